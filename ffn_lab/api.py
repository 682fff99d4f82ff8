"""One function for each command, for scripts and notebooks.

    from ffn_lab import api

    summary = api.train("residual", {"data.dataset": "digits", "model.depth": 4})
    print(summary["test"]["accuracy"])

Each returns, as a dict, what its command prints with `--json`. Bad input raises
`ffn_lab.errors.InputError`, before TensorFlow is loaded wherever that is possible.

These arguments mean the same wherever they appear:

- `settings` takes the keys of `--set`, as in `{"model.width": 64, "train.epochs": 2}`.
- `config` is a YAML file of settings, such as a run's config.yaml. `settings` override it.
- `workdir` is the folder to write. By default it is a new one under runs/.
- `plugins` lists Python files to run first, which register your own blocks.
- `resume` goes on with the run or the study in `workdir`.
- `offline` forbids the use of the network.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ffn_lab.demos import commands as demos
from ffn_lab.studies.challenge import Challenge
from ffn_lab.studies.request import COMPARE, Request
from ffn_lab.workflows import commands as workflows

__all__ = [
    "ablate",
    "activations",
    "challenge",
    "compare",
    "demo",
    "describe",
    "edit",
    "evaluate",
    "export",
    "fit_scaling_law",
    "inspect",
    "list_runs",
    "load_feedforward",
    "load_model",
    "load_tokenizer",
    "predict",
    "report",
    "scale",
    "train",
]

PathLike = str | Path
Settings = Mapping[str, Any]


def train(
    model: str | None = None,
    settings: Settings | None = None,
    *,
    config: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
    profile: bool = False,
) -> dict[str, Any]:
    """Train one model, and return its summary: its scores, its size and its folder.

    Args:
        model: A preset, such as "residual" or "mixer". The default depends on the kind of data.
        profile: Trace a few steps for TensorBoard's Profile tab.
    """
    return workflows.train(
        model, settings, config, workdir, plugins, resume=resume, offline=offline, profile=profile
    ).as_json()


def evaluate(
    run: PathLike,
    settings: Settings | None = None,
    *,
    split: str | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Score the best model of a run, or a pretrained checkpoint.

    Args:
        run: A run's folder, a checkpoint's folder, or "hf:OWNER/NAME".
        split: "train", "validation" or "test". The default is the test split. If `settings` name
            a new `data.dataset` that has no test split, all of it is scored.
    """
    return workflows.evaluate(run, settings, split, plugins, offline).as_json()


def inspect(
    run: PathLike,
    settings: Settings | None = None,
    *,
    split: str = "validation",
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Measure what each block of a trained model does, and each hidden unit.

    It writes inspect.html, inspect.json and units.csv.

    Args:
        run: As for `evaluate`. The files go into a run's own folder, unless `workdir` is given.
        split: The split that the examples come from.
    """
    return workflows.inspect(run, settings, split, workdir, plugins, offline).as_json()


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    settings: Settings | None = None,
    *,
    output: PathLike | None = None,
    length: int = 200,
    temperature: float = 0.8,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Give classes with their probabilities, or values, for new data. Or continue a text.

    Args:
        run: As for `evaluate`.
        inputs: Images, folders, .npz files or tables. For a language model, prompts.
        output: A new CSV file to write the predictions to.
        length: How many tokens to add to each prompt.
        temperature: How randomly to choose each token. 0 always takes the likeliest.
    """
    return workflows.predict(
        run,
        inputs,
        settings,
        output,
        plugins,
        length=length,
        temperature=temperature,
        offline=offline,
    ).as_json()


def edit(
    run: PathLike,
    settings: Settings | None = None,
    *,
    prune: float | str | None = None,
    drop: int | str | Sequence[int] | None = None,
    swap: str | Mapping[int, str] | Sequence[str] | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Drop, swap and prune feedforward layers, in that order, and write the result as a new run.

    It returns that run's summary. Its "validation" and "test" are the scores after the edit, and
    its "edit" has "validation_before" and "test_before". Layers count from 0.

    Args:
        run: As for `evaluate`. It is never changed.
        prune: The share of the hidden units to remove, from 0 to 1. The least important go.
        drop: The layers to remove, such as [2, 3].
        swap: The blocks to put in layers' places, as {2: "swiglu"} or "2:swiglu". In `settings`,
            "model.block_args" go to these blocks, and "train.steps", "train.learning_rate" and
            "train.optimizer" to their fitting.
    """
    return workflows.edit(run, settings, prune, drop, swap, workdir, plugins, offline).as_json()


def export(
    run: PathLike,
    *,
    output: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Write a TensorFlow SavedModel that takes raw inputs and runs without the lab.

    Args:
        run: As for `evaluate`.
        output: A new folder. The default is `export` inside the run's folder.
    """
    return workflows.export(run, output, plugins, offline).as_json()


def load_feedforward(checkpoint: PathLike, *, offline: bool = False) -> list[Any]:
    """Load the feedforward layers of a Llama-style checkpoint, each as a `GatedFeedForward`.

    Args:
        checkpoint: A folder, or "hf:OWNER/NAME".
    """
    return workflows.load_feedforward(checkpoint, offline)


def load_model(
    source: PathLike,
    settings: Settings | None = None,
    *,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Any:
    """Load a trained model as a Keras model that maps raw inputs to logits or values.

    Args:
        source: A run's folder, or a checkpoint: a folder or "hf:OWNER/NAME".
    """
    return workflows.load_model(source, settings, plugins, offline)


def load_tokenizer(source: PathLike, *, offline: bool = False) -> Any:
    """Load a language model's tokenizer.

    Its `encode(text)` gives an array of token ids, `decode(ids)` gives a text, and `vocabulary`
    holds each token's text.

    Args:
        source: As for `load_model`.
    """
    return workflows.load_tokenizer(source, offline)


def activations(
    source: PathLike,
    text: str,
    layers: int | Sequence[int] | None = None,
    *,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Run a language model on a text, and return what passes through its blocks, as NumPy arrays.

    The result has the text's "ids" and "tokens". Its "feedforward" and "token_mixing" map each
    layer's number to arrays with one row for each token: the layer's "input" after its norm, its
    "output", and the "stream" after it. A layer with hidden units also has their "pre_activation"
    and their values, "hidden".

    Args:
        source: As for `load_model`.
        layers: The layers to keep, counted from 0. The default is all.
    """
    return workflows.activations(source, text, layers, plugins, offline)


def describe(
    model: str | None = None,
    settings: Settings | None = None,
    *,
    config: PathLike | None = None,
    input_shape: Sequence[int] | None = None,
    classes: int | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> dict[str, Any]:
    """Print and return a model's shapes, parameters and FLOPs. It needs no data set.

    Args:
        model: As for `train`.
        input_shape: The shape of one example, such as (224, 224, 3).
        classes: The number of classes, or the size of a language model's vocabulary.
    """
    return workflows.describe(
        model, settings, config, input_shape, classes, plugins, offline
    ).as_json()


def ablate(
    study: PathLike | None = None,
    settings: Settings | None = None,
    *,
    config: PathLike | None = None,
    seeds: int | str | None = None,
    max_seeds: int | None = None,
    folds: int | None = None,
    budget: str | None = None,
    repeat: str | None = None,
    split: str | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    reuse: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
    models: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Run a study, write its report, and return its results. `settings` apply to all arms.

    If some trials could not run, the results' "status" is "incomplete".

    Args:
        study: The name of a shipped study, such as "gating", or a YAML file.
        seeds: How many seeds each arm trains with. The default is 5, or 1 for each fold. "auto"
            adds seeds in rounds, until every comparison is decided.
        max_seeds: The most seeds that "auto" may give an arm. The default is 16.
        folds: Cross-validate over this many folds.
        budget: The size to match all arms to, such as "params:150k", "active:150k" or "flops:5M",
            or "none".
        repeat: Run the whole study at each of several values, as in "model.width=32,64".
        split: The split that the arms are judged on: "train", "validation" or "test".
        dry_run: Return the plan and a time estimate, and train nothing.
        jobs: How many trials run side by side. The default is one for each GPU or core. With more
            jobs than GPUs, they share the GPUs.
        ray: Run the trials on a Ray cluster that you have started: its head's "HOST:PORT", or
            "auto" for the one that this machine is a node of. It needs the extra `ffn-lab[ray]`.
        reuse: A folder of studies whose finished trials need not run again, or "none". The default
            is the folder that holds this study.
        models: Presets that take the place of the study's arms.
    """
    return _study(Request(**locals()))


def compare(
    models: Sequence[str] | None = None,
    settings: Settings | None = None,
    *,
    config: PathLike | None = None,
    seeds: int | str | None = None,
    max_seeds: int | None = None,
    folds: int | None = None,
    budget: str | None = None,
    repeat: str | None = None,
    split: str | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    reuse: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
) -> dict[str, Any]:
    """Compare presets at equal parameters, each against each. The options are those of `ablate`.

    Args:
        models: The presets. The default is plain, residual and mixer. On a table or on vectors, a
            linear model and gradient-boosted trees join them.
    """
    return _study(Request(study=COMPARE, **locals()))


def scale(
    study: PathLike | None = None,
    settings: Settings | None = None,
    *,
    sizes: str | Sequence[str | int] | None = None,
    data_per_param: str | float | Sequence[float] | None = None,
    config: PathLike | None = None,
    seeds: int | str | None = None,
    max_seeds: int | None = None,
    folds: int | None = None,
    split: str | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    reuse: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
) -> dict[str, Any]:
    """Run a study at several sizes. The other options are those of `ablate`.

    The results' "rivals" give each comparison's verdicts by size, and its compute multiplier.

    Args:
        sizes: Such as "params:50k,params:200k", or a list of them. "active:" and "flops:" work too.
        data_per_param: The tokens or examples to train on, for each parameter. With several, each
            size trains for each. By default the smallest size trains as long as the study says,
            and the others longer in proportion.
    """
    return _study(Request(name="scale", **locals()))


def challenge(
    block: PathLike | None = None,
    settings: Settings | None = None,
    *,
    quick: bool = False,
    sizes: str | Sequence[str | int] | None = None,
    data_per_param: str | float | Sequence[float] | None = None,
    model: str | None = None,
    config: PathLike | None = None,
    seeds: int | str | None = None,
    max_seeds: int | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    reuse: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
) -> dict[str, Any]:
    """Check a block, and compare it with GELU, SwiGLU and squared ReLU at several sizes.

    The other options, and the results, are those of `scale`. Seeds are added as needed, up to 10.

    Args:
        block: A Python file that registers a block or an activation, or the name of a built-in
            one. The file is run. Of several in one file, choose with "model.block" or
            "model.activation" in `settings`.
        quick: Use one small size.
        model: The preset to put the block in. The default is "llama", or the usual preset for data
            that is not text.
    """
    return _study(Challenge(**locals()))


def fit_scaling_law(
    params: Sequence[float], tokens: Sequence[float], losses: Sequence[float]
) -> dict[str, Any]:
    """Fit L = E + A / N^alpha + B / D^beta, and return the five, with 95% "intervals" for each.

    It needs at least 8 points, in which the parameters and the tokens do not just grow in step.

    Args:
        params: N, for each trained model.
        tokens: D, for each.
        losses: L, for each.
    """
    from ffn_lab.studies import scaling_law

    return scaling_law.fit(params, tokens, losses).as_json()


def report(folder: PathLike, *, split: str | None = None) -> dict[str, Any]:
    """Write the report of a run or a study again from its files, without training.

    Args:
        folder: The folder of the run or the study.
        split: Judge a study's arms on this split, such as "test" for the final table.
    """
    from ffn_lab.studies import commands

    return commands.report(folder, split).as_json()


def list_runs(folder: PathLike = "runs", *, output: PathLike | None = None) -> dict[str, Any]:
    """List the runs, the studies and the studies' trials under a folder, as "runs".

    Each entry has its folder, status, arm, seed, learning rate and scores.

    Args:
        folder: Where to look, at any depth.
        output: A new CSV file to write the list to.
    """
    from ffn_lab.studies import listing

    return listing.run(folder, output).as_json()


def demo(
    name: str,
    *,
    workdir: PathLike | None = None,
    seed: int | None = None,
    widths: str | Sequence[int] | None = None,
    weights: PathLike | Sequence[Mapping[str, Any]] | None = None,
    input: str | Sequence[float] | None = None,
    activation: str | None = None,
    settings: Settings | None = None,
    plugins: Sequence[PathLike] = (),
) -> dict[str, Any]:
    """Print the numbers of a small demonstration, and write its figures.

    Args:
        name: "xor", "collapse", "forward", "regions", "approximation" or "coordinates".
            Only the last takes `settings` and `plugins`.
        seed: The seed of any random weights.
        widths: The widths of the input, the hidden layers and the output, such as [2, 3, 1].
        weights: The layers, each as {"w": matrix, "b": bias} with the matrix as output × input.
            It may also be YAML text, or a file of it.
        input: The input vector.
        activation: The activation of the hidden layers.
    """
    return demos.run(**locals()).as_json()


def _study(request: Request) -> dict[str, Any]:
    # Studies bring SciPy and Matplotlib, which would delay every other command by a second.
    from ffn_lab.studies import commands

    return commands.run(request).as_json()
