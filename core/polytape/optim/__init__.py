"""Optimizers, with PyTorch's names, arguments and defaults."""

from polytape.optim import lr_scheduler
from polytape.optim._adagrad import Adagrad
from polytape.optim._adam import Adam, AdamW
from polytape.optim._optimizer import Optimizer
from polytape.optim._rmsprop import RMSprop
from polytape.optim._scaler import GradScaler
from polytape.optim._sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "GradScaler", "Optimizer", "RMSprop", "lr_scheduler"]
