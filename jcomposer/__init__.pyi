from . import (
    algorithms as algorithms,
    callbacks as callbacks,
    data as data,
    functional as functional,
    interop as interop,
    kernels as kernels,
    layers as layers,
    loggers as loggers,
    methods as methods,
    metrics as metrics,
    models as models,
    optim as optim,
    parallel as parallel,
    prompting as prompting,
    report as report,
    storage as storage,
    trainer as trainer,
)
from .callbacks import Callback as Callback
from .config import Config as Config, Evaluator as Evaluator, load as load
from .core.step.method import Context as Context, Method as Method, Stage as Stage
from .core.step.state import TrainState as TrainState
from .core.step.step import Step as Step
from .core.task.metrics import Metric as Metric
from .core.task.task import Task as Task
from .core.timeline.timeline import Timeline as Timeline
from .loggers import Logger as Logger
from .methods.step import make_step as make_step
from .trainer import (
    Result as Result,
    Trainer as Trainer,
    evaluate as evaluate,
    load_model as load_model,
    train as train,
)
from .trainer.forecast import plan as plan
from .trainer.generation import generate as generate
from .trainer.prediction import predict as predict
from .trainer.previews import preview as preview
from .tuning import Tuned as Tuned, tune as tune
from .utils.errors import (
    ConfigError as ConfigError,
    DivergenceError as DivergenceError,
    JComposerError as JComposerError,
    JComposerWarning as JComposerWarning,
    RunError as RunError,
)
from .utils.time import Time as Time

__version__: str
