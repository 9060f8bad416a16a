"""What a round came to, in print, and whether it did enough to prove anything."""

from collections import Counter


def tally(round):
    visits = round.visits
    return {
        "tokens reported": sum(tokens for visit in visits for tokens, _ in visit.attempts),
        "tokens estimated": sum(tokens for visit in visits for _, tokens in visit.attempts),
        "visits that a budget refused": sum(
            v.ending == "max_total_tokens_reached" and not (v.attempts or v.session) for v in visits
        ),
        "gated calls run": sum(len(visit.paid) for visit in visits),
        "stale answers refused": sum(visit.refused_answers for visit in visits),
        "stored turns": sum(bool(v.session) and v.goal in ("begun", "returned") for v in visits),
        "visits cancelled by SIGTERM": round.count("cancelled by SIGTERM"),
        "log records dropped": round.count("log records dropped"),
        "visits that a store failed": sum(bool(visit.store_errors) for visit in visits),
    }


def problems(round):
    for name, count in tally(round).items():
        if not count and (round.postgres or "store failed" not in name):
            yield f"the round had no {name}, so it proves too little"


def describe(round):
    endings = Counter(visit.ending for visit in round.visits)
    yield f"Round {round.number + 1}: {len(round.visits):,} visits in {round.seconds:.0f} s"
    yield "  " + ", ".join(f"{count:,} {name}" for name, count in tally(round).items())
    yield "  Endings: " + ", ".join(f"{count:,} {name}" for name, count in endings.most_common())
    timeouts = [visit for visit in round.visits if visit.late_s is not None]
    lag_s = max(report.lag_s for report in round.reports)
    yield f"  Worst loop lag {lag_s:.2f} s; {_lateness(timeouts)}"
    for name, (start, end) in sorted(round.windows.items(), key=lambda item: item[1]):
        during = [visit for visit in timeouts if visit.began < end and start < visit.ended]
        yield f"    {name:<19}{end - start:5.1f} s; {_lateness(during)}"


def _lateness(visits):
    if not (late := sorted(visit.late_s for visit in visits)):
        return "no timeouts"
    median = late[len(late) // 2]
    return f"{len(late):,} timeouts, late by {median:.2f} s at the median, {late[-1]:.2f} s at most"
