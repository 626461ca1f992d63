"""A compile process. It answers requests from its standard input until that closes."""

import gc
import importlib
import os
import pickle
import signal
import sys
import traceback


def main(module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the parent has been killed, end without a traceback.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may get among the replies.
    gc.disable()  # Importing a compiler makes many objects and no garbage.
    codegen = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    while True:
        try:
            product, source, target = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            reply = getattr(codegen, product)(source, target)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
