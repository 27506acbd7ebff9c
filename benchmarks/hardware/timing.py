"""Times the gallery beside Triton, on the same source and tiles, and beside PyTorch."""

import importlib.util
import runpy
import statistics
import time

import kit
import torch
from cases import CASES
from checking import TOLERANCES, is_close

SAMPLES = 7
SAMPLE_SECONDS = 0.02
QUEUED_LAUNCHES = 500  # Few enough that the driver's queue does not fill.


class Timer:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.wait = torch.get_device_module(device).synchronize

    def seconds(self, run):
        def sample(count):
            self.wait()
            start = time.perf_counter()
            for _ in range(count):
                run()
            self.wait()
            return (time.perf_counter() - start) / count

        run()
        count = int(SAMPLE_SECONDS / sample(1)) + 1
        return statistics.median(sample(count) for _ in range(SAMPLES))

    def launch_seconds(self, run):
        """The host's time alone."""
        samples = []
        for _ in range(SAMPLES):
            self.wait()
            start = time.perf_counter()
            for _ in range(QUEUED_LAUNCHES):
                run()
            samples.append((time.perf_counter() - start) / QUEUED_LAUNCHES)
        return statistics.median(samples)

    def copy_bandwidth(self, size):
        source, destination = torch.ones(2, size, dtype=torch.uint8, device=self.device)
        return 2 * size / self.seconds(lambda: destination.copy_(source))

    def compilers(self, benchmark, kernel):
        if self.device == "cpu" or not importlib.util.find_spec("triton"):
            return {"hipsr": kernel}
        import triton

        function = runpy.run_path(str(self.folder / benchmark["triton"]))[benchmark["kernel"]]
        return {"hipsr": kernel, "Triton": triton.jit(function)}

    def report(self, benchmark, kernel):
        """Print the benchmark's rows, and return whether our result is right."""
        case = next(case for case in CASES if case.name == benchmark["name"])
        with torch.device(self.device):
            inputs = case.inputs(benchmark["shape"], torch.float16, benchmark["seed"])
        expected = case.eager(*(x.float() if x.is_floating_point() else x for x in inputs))
        tensors = [*inputs, torch.empty(expected.shape, dtype=torch.float16, device=self.device)]
        kernels, times, wrong = self.compilers(benchmark, kernel), {}, []
        for name, each in kernels.items():
            tensors[-1].fill_(torch.nan)
            times[name] = self.seconds(kit.replay(benchmark, each, tensors.__getitem__))
            if not is_close(tensors[-1], expected, TOLERANCES["float16"]).all():
                wrong.append(name)
        times["PyTorch"] = self.seconds(lambda: case.eager(*inputs))
        if case.flops:
            rate = f"{case.flops(*benchmark['shape']) / times['hipsr'] / 1e12:.3g} TFLOP/s"
        else:
            moved = sum(x.nbytes for x in tensors)
            rate = f"{moved / times['hipsr'] / self.copy_bandwidth(moved // 2):.0%} of a copy's bandwidth"
        print_row(case.name, times, f"WRONG: {', '.join(wrong)}" if wrong else rate)

        if case.name == "vector_add":
            one_program = benchmark | {"grid": [1]}
            runs = {
                name: kit.replay(one_program, each, tensors.__getitem__) for name, each in kernels.items()
            }
            print_row("launch", {name: self.launch_seconds(run) for name, run in runs.items()}, "host time")
        return "hipsr" not in wrong


def print_heading():
    print("\n| f16, µs | hipsr | Triton | PyTorch | Speed over Triton's | |\n" + "|---" * 6 + "|")


def print_row(title, times, remark):
    cells = [f"{times[name] * 1e6:.1f}" if name in times else "" for name in ("hipsr", "Triton", "PyTorch")]
    ratio = f"{times['Triton'] / times['hipsr']:.2f}" if "Triton" in times else ""
    print(f"| {' | '.join([title, *cells, ratio, remark])} |", flush=True)
