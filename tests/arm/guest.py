"""What runs under the emulator: it calls the functions that it is sent, and keeps the objects that cannot travel."""

import faulthandler
import itertools
import os
import pickle
import pkgutil
import sys
import traceback
from dataclasses import dataclass

_kept, _numbers = {}, itertools.count()


@dataclass(frozen=True)
class Handle:
    """Stands for an object in the guest."""

    number: int


def keep(function, *args):
    _kept[number := next(_numbers)] = function(*args)
    return Handle(number)


def call_by_name(name, *args):
    """For a function that the host has replaced, and so cannot pickle."""
    return pkgutil.resolve_name(name)(*args)


def serve():
    faulthandler.enable()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek():
        released, function, args = pickle.load(requests)
        for handle in released:
            del _kept[handle.number]
        try:
            reply = function(*(_kept[arg.number] if isinstance(arg, Handle) else arg for arg in args)), None
        except Exception as error:
            reply = error, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
