"""Runs a kit from `export.py` on this machine's GPU: checks every result, then times the benchmarks.

python benchmarks/hardware/run.py kit.zip
"""

import argparse
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import kit
import torch


def run_kit(folder, device, pattern):
    """Returns the number of failures."""
    manifest = json.loads((folder / kit.MANIFEST).read_text())
    if manifest["format"] != kit.FORMAT:
        sys.exit(f"the kit has format {manifest['format']}, and this source tree reads {kit.FORMAT}")
    sys.path.append(str(folder))  # For msgpack, which the imports below need.
    import checking
    import timing

    import hipsr_dsl as hipsr
    from hipsr_dsl import settings

    def each(kind):
        for entry in manifest[kind]:
            if re.search(pattern, entry["name"]):
                yield entry, hipsr.load(folder / entry["bundle"])[entry["kernel"]]

    host = "the CPU" if (name := settings.host_target_name()) == "cpu" else f"the {name} simulator"
    place = torch.cuda.get_device_name() if device == "cuda" else f"{host}, not a GPU"
    print(f"Running on {place}, with PyTorch {torch.__version__}.")

    verdicts = []
    for test, kernel in each("tests"):
        try:
            fault = checking.find_fault(test, kernel, folder, device)
        except hipsr.SimulationError as error:
            fault = str(error)
        except (hipsr.HipsrError, RuntimeError) as error:  # After a fault, a GPU refuses all further work.
            sys.exit(f"{test['name']}: {error}")
        verdicts.append(fault is None)
        if fault:
            print(f"WRONG {test['name']}: {fault}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} launches are right.")

    if benchmarks := list(each("benchmarks")):
        timing.print_heading()
        verdicts += [timing.Timer(folder, device).report(*pair) for pair in benchmarks]
    if not verdicts:
        sys.exit(f"nothing in the kit matches {pattern.pattern!r}")
    return verdicts.count(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kit", type=Path, help="it holds code, so run only a kit that you trust")
    parser.add_argument("--only", default="", type=re.compile, help="a regular expression for the names")
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses without a GPU"
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU. To rehearse without one, pass --device cpu")
    if not zipfile.is_zipfile(arguments.kit):
        sys.exit(f"{arguments.kit} is not a kit: make one with export.py")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(arguments.kit) as archive:
        archive.extractall(folder)
        return int(run_kit(Path(folder), arguments.device, arguments.only) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
