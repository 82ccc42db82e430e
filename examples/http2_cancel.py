"""Three streams on one HTTP/2 connection. One is reset, and the others run to their end.

python examples/http2_cancel.py [PORT], beside `triolet serve`

It uses h2 itself, because httpx sends no RST_STREAM for a stream that is abandoned.
"""

import json
import sys

import h2.connection
import h2.errors
import h2.events
import trio


def ask(connection: h2.connection.H2Connection, topic: str) -> int:
    messages = [{"role": "user", "content": f"Tell a story about {topic}."}]
    body = {"messages": messages, "max_tokens": 60, "stream": True}
    stream_id = connection.get_next_available_stream_id()
    target = [(":scheme", "http"), (":authority", "localhost"), (":path", "/v1/chat/completions")]
    connection.send_headers(stream_id, [(":method", "POST"), *target])
    connection.send_data(stream_id, json.dumps(body).encode(), end_stream=True)
    return stream_id


async def main(port: str = "8000") -> None:
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    topics = {ask(connection, topic): topic for topic in ("a fox", "a ship", "a clock")}
    received = dict.fromkeys(topics, b"")
    async with await trio.open_tcp_stream("127.0.0.1", int(port)) as stream:
        while topics:
            await stream.send_all(connection.data_to_send())
            if not (data := await stream.receive_some()):
                sys.exit("The server closed the connection.")
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    received[event.stream_id] += event.data
                    connection.acknowledge_received_data(
                        event.flow_controlled_length, event.stream_id
                    )
                    if topics.get(event.stream_id) == "a ship":
                        connection.reset_stream(event.stream_id, h2.errors.ErrorCodes.CANCEL)
                        print(f"{topics.pop(event.stream_id)}: cancelled at its first chunk")
                elif isinstance(event, h2.events.StreamEnded) and event.stream_id in topics:
                    is_whole = received[event.stream_id].endswith(b"data: [DONE]\n\n")
                    print(f"{topics.pop(event.stream_id)}: {'finished' if is_whole else 'failed'}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
