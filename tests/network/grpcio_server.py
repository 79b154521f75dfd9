"""A grpcio server whose messages are plain bytes. Its arguments are its address and channel options."""

import asyncio
import sys

import grpc

served = 0
cancelled = 0


async def echo_metadata(context):
    metadata = dict(context.invocation_metadata())
    if "x-initial" in metadata:
        await context.send_initial_metadata([("x-initial", metadata["x-initial"])])
    if "x-trailing-bin" in metadata:
        context.set_trailing_metadata([("x-trailing-bin", metadata["x-trailing-bin"])])


async def obey(message, context):
    """A message is a command and its argument, and then any padding after a zero byte."""
    global served
    command, _, argument = message.partition(b"\0")[0].decode().partition(" ")
    if command == "fail":
        code, _, details = argument.partition(" ")
        await context.abort(next(own for own in grpc.StatusCode if own.value[0] == int(code)), details)
    if command == "sleep":
        await asyncio.sleep(float(argument))
    if command == "counts":
        return f"{served} {cancelled}".encode()
    if command == "deadline":
        return str(context.time_remaining()).encode()
    served += 1
    return bytes(int(argument)) if command == "size" else b""


def count_if_cancelled(context):
    def on_done(done):
        global cancelled
        cancelled += done.cancelled() or done.code() is None

    context.add_done_callback(on_done)


async def unary(message, context):
    await echo_metadata(context)
    return await obey(message, context)


async def upload(messages, context):
    count_if_cancelled(context)
    total = sum([len(message) async for message in messages])
    return str(total).encode()


async def download(message, context):
    for size in message.split():
        yield bytes(int(size))


async def duplex(messages, context):
    count_if_cancelled(context)
    await echo_metadata(context)
    async for message in messages:
        yield await obey(message, context)


async def main():
    options = [(name, int(value)) for name, value in (own.split("=") for own in sys.argv[2:])]
    server = grpc.aio.server(options=options)
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
        "Download": grpc.unary_stream_rpc_method_handler(download),
        "Duplex": grpc.stream_stream_rpc_method_handler(duplex),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Interop", methods)])
    server.add_insecure_port(sys.argv[1])
    await server.start()
    await server.wait_for_termination()


asyncio.run(main())
