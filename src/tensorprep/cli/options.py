"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

Target = Annotated[str, Argument(help="A data folder, a data file or a pipeline file.")]
Dataset = Annotated[str, Argument(metavar="NAME[@VERSION]", help="A dataset in the store.")]
Store = Annotated[
    str | None,
    Option(
        metavar="FOLDER|URL",
        help="Default: the pipeline's `store:`, else $TENSORPREP_STORE, else ./.tensorprep.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Name = Annotated[str | None, Option(help="The dataset's name. Default: the target's stem.")]
Model = Annotated[str | None, Option(help="The model to embed with, such as torchvision/resnet50.")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The label column, or `none`.")]
Text = Annotated[str | None, Option(metavar="COLUMN", help="The column of texts to embed.")]
Type = Annotated[str | None, Option(help="The kind of source, such as audio, coco, yolo or voc.")]
Precision = Annotated[str | None, Option(help="Of the models: fp32, bf16, fp16 or int8.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N, mps or xpu.")]
Workers = Annotated[int | None, Option(help="Threads to compute on. Default: one for each core.")]
Runner = Annotated[str | None, Option(help="local, dask, or the address of a Dask scheduler.")]
Refit = Annotated[bool, Option("--refit", help="Fit frozen statistics again.")]
MaxRemoved = Annotated[
    float | None,
    Option(metavar="SHARE", help="Of the latest version's rows that may go. Default: 0.5; 1: all."),
]
KeepSplits = Annotated[
    bool | None, Option(help="Whether edited rows keep their splits. Default: such an edit stops.")
]
MaxCalls = Annotated[
    int | None, Option(metavar="N", help="Let external steps make at most N calls in a run.")
]
Yes = Annotated[bool, Option("--yes", help="Pay again for answers that an edit has outdated.")]
KeepAnswers = Annotated[bool, Option("--keep-answers", help="Keep those answers instead.")]
Limit = Annotated[
    int | None, Option(metavar="N", help='Preview N rows, spread over the classes; "latest" stays.')
]
Debug = Annotated[
    bool, Option("--debug", help="Run on one thread, and show your own code's traceback.")
]
Flow = Annotated[
    bool, Option("--flow", help="Be a Prefect flow run, even if a server must start for it.")
]
UnusedStore = Annotated[str | None, Option(hidden=True)]  # so that a script can pass it to all
