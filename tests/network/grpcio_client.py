"""Calls a server with grpcio, and prints each call's status code.

Its arguments are the address, a service config, and then one path for each call, or `path:script`.
"""

import sys

import grpc

with grpc.insecure_channel(sys.argv[1], [("grpc.service_config", sys.argv[2])]) as channel:
    grpc.channel_ready_future(channel).result()
    for number, call in enumerate(sys.argv[3:]):
        path, _, script = call.partition(":")
        try:
            channel.unary_unary(path)(b"", metadata=[("x-call", str(number)), ("x-script", script)])
            print(0)
        except grpc.RpcError as error:
            print(error.code().value[0])
