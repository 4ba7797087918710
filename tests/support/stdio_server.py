"""A stdio server, written without an SDK, whose tools misbehave on request. Each call has a thread."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

FLAGS = sys.argv[1:]
received = []
answers = queue.Queue()
lock = threading.Lock()
added = []


def write(text):
    with lock:
        sys.stdout.buffer.write((text if isinstance(text, bytes) else text.encode()) + b"\n")
        sys.stdout.buffer.flush()


def send(**frame):
    write(json.dumps({"jsonrpc": "2.0", **frame}))


def echo(frame, line, text="", seconds=0, **_):
    time.sleep(seconds)
    return text


def raw(frame, line, **_):
    """Answers with the line that it was sent."""
    return line.decode().rstrip("\n")


def verbatim(frame, line, text):
    write(text.replace("ID", json.dumps(frame["id"])).encode("latin-1"))


def big(frame, line, size, id_last=False):
    """Answers with a line of exactly `size` bytes."""
    own, result = f'"id":{json.dumps(frame["id"])}', '"result":{"content":[{"type":"text","text":"%s"}]}'
    shape = f'{{{result},"jsonrpc":"2.0",{own}}}' if id_last else f'{{"jsonrpc":"2.0",{own},{result}}}'
    write(shape % ("x" * (size - len(shape) + 2)))


def progress(frame, line, text, seconds=0.2):
    for step in (1, 2):
        token = frame["params"]["_meta"]["progressToken"]
        send(method="notifications/progress", params={"progressToken": token, "progress": step, "message": text})
        time.sleep(seconds)
    return text


def ask(frame, line):
    send(id="question", method="elicitation/create", params={"message": "Name?", "requestedSchema": {}})
    return json.dumps(answers.get())


def notify(frame, line, method, params):
    send(method=method, params=params)
    return "sent"


def add_tool(frame, line, name):
    added.append(name)
    for request in received:
        if request.get("method") == "subscriptions/listen":
            meta = {"io.modelcontextprotocol/subscriptionId": request["id"]}
            send(method="notifications/tools/list_changed", params={"_meta": meta})
            return "added"
    return notify(frame, line, "notifications/tools/list_changed", {})


def noisy(frame, line):
    write("Welcome to the noisy server!")
    sys.stderr.write(("e" * 1023 + "\n") * 256)
    sys.stderr.flush()
    return "through the noise"


def about(frame, line):
    return json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ), "argv": FLAGS})  # noqa: PTH109


def history(frame, line):
    return json.dumps(received)


def note(frame, line, path, text):
    """Leaves a trace of the call that outlasts any process."""
    with open(path, "a") as file:  # noqa: PTH123
        file.write(text + "\n")
    return text


def linger(frame, line):
    """Starts a grandchild, and from now on ignores being asked to stop."""
    FLAGS.append("stubborn")
    return str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]).pid)


def crash(frame, line):
    os._exit(3)


TOOLS = {
    tool.__name__: tool
    for tool in (echo, raw, verbatim, big, progress, ask, notify, add_tool, noisy, about, history, note, linger, crash)
}


def answer(frame, line):
    method, params = frame["method"], frame.get("params", {})
    modern = "io.modelcontextprotocol/protocolVersion" in params.get("_meta", {})
    capabilities = {"tools": {"listChanged": True}}
    instructions = {"instructions": os.environ["INSTRUCTIONS"]} if "INSTRUCTIONS" in os.environ else {}
    result = {}
    if method == "initialize" and "modern" in FLAGS:
        return send(id=frame["id"], error={"code": -32601, "message": "Method not found"})
    if method == "initialize":
        result = {"protocolVersion": params["protocolVersion"], "capabilities": capabilities, **instructions}
        result["serverInfo"] = {"name": "scripted", "version": "1"}
    elif method == "server/discover":
        if "legacy" in FLAGS:
            return send(id=frame["id"], error={"code": -32601, "message": "Method not found"})
        if "silent" in FLAGS:
            return None
        result = {"supportedVersions": ["2026-07-28"], "capabilities": capabilities, **instructions}
    elif method == "subscriptions/listen":
        meta = {"io.modelcontextprotocol/subscriptionId": frame["id"]}
        granted = {"_meta": meta, "notifications": params["notifications"]}
        return send(method="notifications/subscriptions/acknowledged", params=granted)
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in [*TOOLS, *added]]}
    elif method == "tools/call":
        text = TOOLS.get(params["name"], echo)(frame, line, **params.get("arguments", {}))
        if text is None:
            return None
        result = {"content": [{"type": "text", "text": text}]}
    if modern:
        result |= {"resultType": "complete"} | ({} if "content" in result else {"ttlMs": 0, "cacheScope": "public"})
    return send(id=frame["id"], result=result)


time.sleep(float(os.environ.get("START_SECONDS", 0)))
signal.signal(signal.SIGTERM, lambda *_: "stubborn" in FLAGS or os._exit(0))
for line in sys.stdin.buffer:
    frame = json.loads(line)
    if len(line) < 10_000:
        received.append(frame)
    if "method" not in frame:
        answers.put(frame)
    elif "id" in frame and "hang" not in FLAGS:
        threading.Thread(target=answer, args=(frame, line), daemon=True).start()
time.sleep(120 if "stubborn" in FLAGS else 0)
os._exit(0)
