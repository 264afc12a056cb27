"""`make run`: start the four services, map one scene through them, and stop them."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from examples.synthetic_scene import write_synthetic_scene

SWATH = str(Path(sys.executable).with_name("swath"))
CAPTIONED = {
    "preprocess": "raster-tiles",
    "postprocess": "raster-mosaic",
    "options": {"caption": "Synthetic scene"},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", help="by default, a synthetic scene")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    environment = dict(os.environ)
    scene = args.input
    if scene is None:
        scene = str(write_synthetic_scene(args.output / "synthetic-scene.tif"))
        print(f"Made a synthetic scene: {scene}", flush=True)
        environment["SWATH_PROCESSORS"] = json.dumps({"segmentation": CAPTIONED})
    stem = args.output / Path(scene.partition("?")[0]).stem

    serve = [SWATH, "serve", "--model", args.model, "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True, env=environment) as services:
        try:
            for line in services.stdout or ():
                print(line, end="", flush=True)
                if line.startswith("gateway is ready"):
                    gateway = line.partition("grpc ")[2].split(",")[0].strip()
                    outputs = ["-o", f"{stem}-map.tif", "--preview", f"{stem}-preview.png"]
                    return subprocess.call(
                        [SWATH, "run", "--server", gateway, *outputs, "--", scene]
                    )
            return services.wait()
        finally:
            services.terminate()


if __name__ == "__main__":
    sys.exit(main())
