"""Places for the rows of a log, to give to `LogReport(to=[...])`.

To write your own, subclass `Sink`. Any callable that takes a row is a sink too.
"""

from stoker.log.sink import Sink
from stoker.sinks.csv import CSV
from stoker.sinks.data_files import DataFiles
from stoker.sinks.html import HTML
from stoker.sinks.message import Message
from stoker.sinks.mlflow import MLflow
from stoker.sinks.plot import Plot
from stoker.sinks.table import Table
from stoker.sinks.tensorboard import TensorBoard
from stoker.sinks.visdom.sink import Visdom
from stoker.sinks.wandb import WandB

__all__ = [
    "CSV",
    "HTML",
    "DataFiles",
    "MLflow",
    "Message",
    "Plot",
    "Sink",
    "Table",
    "TensorBoard",
    "Visdom",
    "WandB",
]
