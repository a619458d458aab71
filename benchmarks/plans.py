"""Check the cost model on this CPU: time its choice and the plans that it ranks next.

python benchmarks/plans.py [--random 20] [--seed N] [--rivals 6]
"""

import argparse
import functools
import secrets
import statistics
from unittest import mock

from common import print_header, print_machine_info, print_row, time_interleaved
from workloads import DEEP, NAMED, draw_workloads

from skconv._kernels import planning

CYCLES = 3e8  # of work in one timing
MAX_COST_RATIO = 2.5  # times the estimated cost of the choice


def select_plans(workload, count):
    """Return the cheapest plans by the model, and the cheapest of each algorithm and blocking."""
    cost = functools.partial(planning.estimate_cycles, workload)
    plans = sorted(planning.iter_candidate_plans(workload), key=cost)
    kinds = {(bool(plan.schemes), plan.parts, plan.lanes): plan for plan in reversed(plans)}
    selected = dict.fromkeys([*plans[: count + 1], *kinds.values()])
    return [plan for plan in selected if cost(plan) < MAX_COST_RATIO * cost(plans[0])]


def describe_plan(plan):
    if plan.schemes is None:
        return f"direct, {plan.lanes} lanes"
    down, across = plan.schemes
    return f"{type(down).__name__} {down.size}x{across.size}, {plan.lanes} lanes"


def time_plans(shape, rivals):
    """Return the seconds that each plan takes on one thread, with the model's choice first."""
    model = shape.make_model(shape.make_images(1))
    model[0].n_jobs = 1
    workload = planning.Workload(
        (shape.used_side,) * 2, model[0].filters_.shape, (shape.stride,) * 2
    )
    choice = planning.choose_plans(workload)
    images = shape.make_images(
        max(1, round(CYCLES / (choice.cycles + shape.side**2 * shape.channels)))
    )

    def run_plan(plan):
        with mock.patch.object(
            planning, "choose_plans", lambda w, c=planning.choose_plans: c(w)._replace(best=plan)
        ):
            model.transform(images)

    return time_interleaved(
        {plan: functools.partial(run_plan, plan) for plan in select_plans(workload, rivals)}
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--random", type=int, default=20)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--rivals", type=int, default=6)
    args = parser.parse_args()
    print_machine_info()
    print(f"Random shapes from seed {args.seed}")
    print_header("Shape", "Chosen", "Fastest", "Chosen over fastest")
    ratios = []
    for shape in *NAMED, *DEEP, *draw_workloads(args.random, args.seed):
        times = time_plans(shape, args.rivals)
        chosen, fastest = next(iter(times)), min(times, key=times.get)
        ratios.append(times[chosen] / times[fastest])
        print_row(shape, describe_plan(chosen), describe_plan(fastest), f"{ratios[-1]:.2f}")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, highest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
