"""A gated tool runs only after a yes for that very call, with the arguments that were shown."""

from collections import Counter


def problems(round):
    yeses, paid = {}, Counter()
    for visit in round.visits:
        if Counter(visit.paid) - Counter(visit.approved.values()):
            yield f"a gated tool ran without its user's yes: {visit}"
        yeses |= visit.approved
        paid.update(visit.paid)
    for arguments in paid - Counter(yeses.values()):
        yield f"one yes, given in several visits, ran a gated tool twice with {arguments}"
