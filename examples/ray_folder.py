"""Streams every recording of a folder through a model, on all the cores of a Ray cluster.

pip install ".[ray]"
python examples/ray_folder.py model.onnx recordings/ results/

The model takes [1, 1, time] and gives audio of the same layout and sample rate. Ray starts on this
machine, or joins the cluster in $RAY_ADDRESS; every node must then see both folders.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
import soundfile

import loopwise as lw

CHUNK = 1920  # A multiple of most models' strides.


class Worker:
    """Ray makes one in each actor, so each compiles the model once, for its own processor."""

    def __init__(self, model, results):
        self.stream = lw.stream(model, chunk=CHUNK, threads=1)
        self.results = results

    def __call__(self, row):
        """Only paths travel through Ray. A file that fails is reported, and stops no other."""
        result = self.results / f"{Path(row['path']).name}.wav"
        draft = result.with_suffix(".part")
        try:
            self.process(row["path"], draft)
        except (lw.LoopwiseError, soundfile.SoundFileError) as error:
            draft.unlink(missing_ok=True)
            return row | {"result": "", "error": str(error)}
        return row | {"result": str(draft.replace(result)), "error": ""}

    def process(self, source, target):
        [name], [output] = [each.name for each in self.stream.inputs], self.stream.output_names
        self.stream.reset()  # The last file may have failed half way.
        with (
            soundfile.SoundFile(source) as file,
            soundfile.SoundFile(target, "w", file.samplerate, 1, "FLOAT", format="WAV") as out,
        ):
            for block in file.blocks(32 * CHUNK, dtype="float32", always_2d=True):
                out.write(self.stream.push({name: block.T[None]})[output].ravel())
            out.write(self.stream.flush()[output].ravel())


def check(model, row):
    """Compares one result with a run on the whole recording."""
    compiled = lw.compile(model)
    samples = soundfile.read(row["path"], dtype="float32")[0]
    [expected] = compiled.run({compiled.inputs[0].name: samples[None, None]}).values()
    bound = 1e-4 * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(soundfile.read(row["result"])[0], expected.ravel(), 0, bound)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "recordings", "results"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    model = arguments.model.read_bytes()  # It goes to the actors, so they need no copy of the file.
    lw.stream(model, chunk=CHUNK)  # If it cannot stream, say so here and not in every actor.
    files = sorted(arguments.recordings.iterdir())
    rows = [{"path": str(path)} for path in files if path.suffix.lower() in (".wav", ".flac")]
    if not rows:
        parser.error(f"there is no .wav or .flac file in {arguments.recordings}")
    arguments.results.mkdir(parents=True, exist_ok=True)

    ray.init(ignore_reinit_error=True)
    reports = (
        ray.data.from_items(rows)
        .map(
            Worker,
            fn_constructor_args=(model, arguments.results),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=len(rows)),
            num_cpus=1,
        )
        .take_all()
    )

    done = [row for row in reports if not row["error"]]
    if done:
        check(model, min(done, key=lambda row: Path(row["path"]).stat().st_size))
        print(f"Wrote {len(done)} of {len(rows)} results; the smallest matches the offline model.")
    if failures := [f"{row['path']}: {row['error']}" for row in reports if row["error"]]:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
