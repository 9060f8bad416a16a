"""Draft, review and revise an article, and see where the time and the tokens went.

python examples/article_pipeline.py "Why queues need bounds"
"""

import sys

from beam_agent import Agent, Rejected
from beam_agent.pipeline import Context, Pipeline, Stage

MODEL = "openai-responses:gpt-6-luna"
writer = Agent(MODEL, name="writer", instructions="Write a short, plain article.")
reviewer = Agent(
    MODEL, name="reviewer", instructions="List this draft's faults. If it has none, say APPROVED."
)


def short_enough(article: str) -> bool | Rejected:
    return len(article.split()) <= 400 or Rejected("it is over 400 words")


def revision(ctx: Context) -> str:
    return f"Revise this draft:\n{ctx.results['draft'].output}\n\nThe review:\n{ctx.input}"


def approved(ctx: Context) -> bool:
    return ctx.results["review"].output.strip() == "APPROVED"


articles = Pipeline(
    "articles",
    [
        Stage("draft", writer, validate=short_enough, max_attempts=2),
        Stage("review", reviewer, timeout_s=120),
        Stage("revise", writer, goal=revision, skip_if=approved),
        Stage("publish", lambda ctx: ctx.results["draft"].output if approved(ctx) else ctx.input),
    ],
    max_total_tokens=20_000,
)

if __name__ == "__main__":
    result = articles.run_sync(" ".join(sys.argv[1:]) or "Why queues need bounds")
    print(f"{'stage':8} {'ms':>8} {'in':>7} {'out':>7}  ending")
    for stage in result.stages:
        tokens = f"{stage.usage.input_tokens!s:>7} {stage.usage.output_tokens!s:>7}"
        print(f"{stage.name:8} {stage.duration_ms:8.1f} {tokens}  {stage.termination_cause}")
    if not result.ok:
        sys.exit(result.error)
    print(f"\n{result.output}")
