"""What each option means, for `--help` and for the docstrings. A signature says who takes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    value: str  # What the help shows after `=`, or in place of a positional argument.
    help: str
    setting: str | None = None  # The key of `settings` that its flag stands for.
    repeated_as: str | None = None  # The name of its flag, if that may be given many times.


OPTIONS = {
    "run": Option("RUN", "A run's folder, a checkpoint's folder, or hf:OWNER/NAME[@REVISION]."),
    "study": Option("STUDY", "The name of a study that comes with the lab, or a YAML file."),
    "block": Option(
        "FILE|NAME...",
        "A Python file that registers a block, an activation, a norm, a token mixer or a residual "
        "rule, the name of a built-in one, or a YAML file of settings. A Python file is run. If it "
        "has several parts, choose one with its setting, such as model.block. Several challengers "
        "of one kind are screened, and the best are confirmed.",
    ),
    "folder": Option("DIR", "The folder of a run or a study."),
    "name": Option(
        "NAME",
        "xor (a perceptron fails, and one hidden layer does not), collapse (a stack "
        "without activations is one affine map), forward (every value of a forward pass), regions "
        "(the linear regions of a ReLU network), approximation (error against width) or "
        "coordinates (the coordinate check of µP). Only the last takes settings and plug-ins.",
    ),
    "inputs": Option(
        "INPUT...", "Images, folders, .npz files or tables. For a language model, prompts."
    ),
    "model": Option(
        "NAME",
        "mlp, plain, residual (the default on tables and vectors), mixer (the default), "
        "mixer_long, transformer (the default on text), llama, modern, linear, trees, bare (the "
        "default on a task), or a published size: mixer_s32, mixer_s16, mixer_b32, mixer_b16 or "
        "mixer_l16.",
    ),
    "settings": Option(
        "KEY=VALUE", "Settings of docs/settings.md, such as model.width.", repeated_as="set"
    ),
    "config": Option(
        "FILE", "A YAML file of settings, such as a run's config.yaml. Other settings override it."
    ),
    "plugins": Option(
        "FILE.py", "Python files to run first, which register your blocks.", repeated_as="plugin"
    ),
    "workdir": Option("DIR", "The folder to write. The default is a new one under runs/."),
    "resume": Option("", "Continue the run or the study that is in the workdir."),
    "offline": Option("", "Never use the network. FFN_LAB_OFFLINE=1 does the same."),
    "profile": Option("", "Trace a few steps for TensorBoard's Profile tab."),
    "split": Option("train|validation|test", "The split on which the arms are compared."),
    "format": Option("NAME", "The kind of file to write."),
    "output": Option("PATH", "A new CSV file to write the result to."),
    "models": Option("A,B,...", "Presets that take the place of the study's arms."),
    "seeds": Option(
        "N|auto",
        "How many seeds each arm trains with. The default is 5, or 1 for each fold. With auto, "
        "seeds are added until every comparison is decided.",
    ),
    "max_seeds": Option("N", "The most seeds that auto may give an arm. The default is 16."),
    "folds": Option("K", "Cross-validate over this many folds."),
    "budget": Option(
        "params:150k|active:150k|flops:5M|params|none",
        "The size to which all arms are matched, such as params:150k. A bare params means that of "
        "the smallest arm.",
    ),
    "repeat": Option(
        "KEY=A,B,...", "Run the whole study at each of several values, as in model.width=32,64."
    ),
    "sizes": Option(
        "params:50k,params:200k,...",
        "The model sizes, such as params:50k,params:200k. active:, flops: and blocks:, "
        "which leaves out the embeddings and the head, work too.",
    ),
    "data_per_param": Option(
        "N,...",
        "The tokens or examples to train on for each parameter. With several values, each size "
        "trains for each, which gives the points for a scaling law.",
    ),
    "quick": Option("", "Use one small size, at one length of training."),
    "why": Option(
        "", "Also measure how each block stores facts, fits a curve and learns a parity."
    ),
    "robust": Option(
        "",
        "Also ask whether each verdict survives four times the training, the llama backbone, "
        "AdamW, and three times the best learning rate.",
    ),
    "rivals": Option(
        "A,B,...",
        "The parts to beat, as names or files. For a block, the default is gelu,swiglu,relu2.",
    ),
    "ladder": Option(
        "small|standard",
        "small suits any machine, and is the default. standard goes from 0.8M to 50M parameters on "
        "FineWeb-Edu, and needs a GPU. Sizes from 0.75M up choose it too.",
    ),
    "hours": Option(
        "H", "Go as far up the standard ladder as this many hours allow. Without sizes, it is 1."
    ),
    "dry_run": Option(
        "",
        "Show the plan, with its time and its disk space, and train nothing. With --resume, "
        "show what is left.",
    ),
    "jobs": Option(
        "N",
        "How many training runs go side by side. The default is one for each GPU or core, and "
        "for small models several that take turns on each GPU.",
    ),
    "together": Option(
        "auto|N",
        "How many runs that differ only in seed, learning rate and weight decay train as one "
        "group. With auto, the lab chooses what is fastest on the device.",
    ),
    "ray": Option(
        "HOST:PORT|auto",
        "Train on a Ray cluster that you have started. Give its head's HOST:PORT, or auto for the "
        "cluster that this machine is a node of. It needs the extra ffn-lab[ray].",
    ),
    "reuse": Option(
        "DIR|none",
        "A folder of studies whose finished runs need not be repeated, or none. The default is the "
        "folder that holds this study.",
    ),
    "input_shape": Option(
        "H,W,C",
        "The shape of one example. Without a data set, the default is 28,28,1 with "
        "10 classes, or 224,224,3 with 1,000 for a published Mixer.",
    ),
    "classes": Option("N", "The number of classes, or the size of a language model's vocabulary."),
    "prune": Option("SHARE", "The share of the hidden units to remove, least important first."),
    "drop": Option("2,3,...", "The feedforward layers to remove.", repeated_as="drop"),
    "swap": Option(
        "LAYER:BLOCK,...",
        "Blocks to put in layers' places, as in 2:swiglu. Each is fitted to the old layer's "
        "outputs, for 500 steps by default. The settings model.block_args, train.steps, "
        "train.learning_rate and train.optimizer apply to them.",
        repeated_as="swap",
    ),
    "length": Option("N", "The most tokens to add to each prompt."),
    "temperature": Option("T", "How randomly to choose each token. 0 always takes the likeliest."),
    "widths": Option("2,3,1", "The widths of the input, the hidden layers and the output."),
    "weights": Option(
        "FILE|TEXT",
        "The layers, with each w as output × input, as a list, YAML text or a file: "
        "[{w: [[1, 1], [1, 1]], b: [0, -1]}, {w: [[1, -2]]}].",
    ),
    "input": Option("X1,X2", "The input vector."),
    "activation": Option("NAME", "The activation of the hidden layers. The default is tanh."),
    # Flags that stand for one setting.
    "dataset": Option(
        "NAME|PATH",
        "A folder of images, IDX files or texts; a .csv, .tsv, .parquet, .npz, .txt or .jsonl "
        "file; digits; task:facts, task:smooth or task:parity; or a data set of TensorFlow "
        "Datasets. The default is fashion_mnist, or tiny_shakespeare for a language model.",
        "data.dataset",
    ),
    "target": Option("COLUMN", "The column of a table to predict.", "data.target"),
    "data_dir": Option(
        "DIR", "Where TFDS keeps its data. The default is ~/tensorflow_datasets.", "data.data_dir"
    ),
    "seed": Option("N", "The seed of all that is random. The default is 0.", "seed"),
    "epochs": Option("N", "The number of passes over the training split.", "train.epochs"),
    "steps": Option("N", "The number of optimizer steps, in place of epochs.", "train.steps"),
    "batch_size": Option("N", "The examples in a batch, over all replicas.", "train.batch_size"),
    "device": Option("auto|cpu|gpu", "auto takes every GPU, or else the CPU.", "runtime.device"),
    "replicas": Option(
        "N", "How many GPUs, or logical CPU devices, to use on each machine.", "runtime.replicas"
    ),
    "precision": Option(
        "auto|float32|bfloat16_matmul|bfloat16|float16",
        "auto is bfloat16 on a GPU that has it, and float32 elsewhere.",
        "train.precision",
    ),
    "init_from": Option(
        "RUN|DIR|hf:NAME",
        "Start from the weights of a run, or of a GPT-2, Llama-style or timm Mixer checkpoint.",
        "model.init_from",
    ),
    "train_only": Option(
        "2,3,...",
        "Freeze all but these feedforward layers, counted from 0. The words stem, token_mixing, "
        "feedforward and head name whole parts.",
        "train.only",
    ),
    # Flags that every command has.
    "json": Option("", "Print the result as one JSON object, alone on standard output."),
    "verbose": Option("", "Show TensorFlow's own log lines. FFN_LAB_VERBOSE=1 does the same."),
}
DATA = ("dataset", "target", "data_dir")
TRAINING = (*DATA, "seed", "epochs", "steps", "batch_size", "precision", "device", "replicas")
