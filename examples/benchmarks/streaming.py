"""How much of the transfer StreamingDiLoCo hides behind its steps, beside DiLoCo with the same period."""

import contextlib

from catalogue import Contender
from link import limit, linked_hosts, wire_seconds
from measure import alternate, median
from network import WORK, Setup
from report import Report, figure, milliseconds, ratio_with_quartiles, table
from team import Round

FRAGMENTS = 2
PERIODS_A_ROUND = 2

# A period computes for this many times its transfer, so DiLoCo computes for two thirds of the time.
COMPUTE_OVER_TRANSFER = 2

# The same loop, with a period that never ends.
SILENT = Contender("no communication", "diloco", backend="gloo", flags=(f"--period={1 << 30}",))


def waiting_share(rounds: list[Round]) -> float:
    return median(rounds, "waiting_seconds") / median(rounds, "seconds")


def run(setup: Setup, period: int | None) -> Report:
    """Without a period, one is chosen for the speed of this machine."""
    transfer = wire_seconds(4 * WORK.parameters, setup.mbit)
    with linked_hosts() as slow, linked_hosts() as fast, contextlib.ExitStack() as stack:
        limit(slow, setup.mbit)
        silent = setup.team(SILENT, fast, stack)
        if period is None:
            step = median([silent.run(50) for _ in range(7)], "seconds")
            period = FRAGMENTS * max(2, round(COMPUTE_OVER_TRANSFER * transfer / step / FRAGMENTS))
        delay = period // FRAGMENTS - 1

        methods = {"DiLoCo": "diloco", "StreamingDiLoCo": "streaming"}
        flags = (f"--period={period}", f"--fragments={FRAGMENTS}", f"--delay={delay}")
        teams = [silent] + [
            setup.team(Contender(name + link, method, backend="gloo", flags=flags), hosts, stack)
            for name, method in methods.items()
            for link, hosts in (("", slow), (", no limit", fast))
        ]
        # Each round then starts and ends just after a merge. A fragment in flight between rounds would travel for free.
        for team in teams:
            team.run(period + delay)
        rounds = alternate(teams, [PERIODS_A_ROUND * period] * len(teams), setup.rounds)
        timed = {team.contender.name: each for team, each in zip(teams, rounds, strict=True)}

    rows = table(
        {
            "policy": f"`{name}<{period}>`",
            "ms a step": milliseconds(timed[name]),
            "computing, by the loop without communication": ratio_with_quartiles(timed[SILENT.name], timed[name]),
            "by the loop without the limit": ratio_with_quartiles(timed[f"{name}, no limit"], timed[name]),
            "1 - `timing().waiting` / time": f"{1 - waiting_share(timed[name]):.2f}",
            "payload bytes a step": f"{median(timed[name], 'payload_bytes'):,.0f}",
        }
        for name in methods
    )
    step = median(timed[SILENT.name], "seconds")
    legend = (
        f"Without communication a step takes {milliseconds(timed[SILENT.name])} ms.\n"
        f"Each of {FRAGMENTS} fragments needs {figure(1e3 * transfer / FRAGMENTS)} ms on the wire, "
        f"and has a delay of {delay} steps, or {figure(1e3 * delay * step)} ms.\n"
        "A share is the other loop's time over this one's: the median of the rounds, then their quartiles.\n"
        "`waiting` is that of the rank that waits least."
    )
    heading = setup.heading("StreamingDiLoCo beside DiLoCo")
    return Report(f"{heading}\n\n{legend}\n\n{rows}", {"period": period, "delay": delay, **timed})
