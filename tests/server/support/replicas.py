"""A load that Ray's processes can import."""

from ninfer_cli.base.errors import GpuError
from ninfer_cli.cli.commands.serve_process import load_for_server
from ninfer_cli.engine.request.reply import Reply


def fragile_load(*arguments):
    """Its engine fails at the first token."""

    def take(*_):
        raise GpuError("the GPU is lost")

    Reply.take = take
    return load_for_server(*arguments)
