"""A stand-in for the `adb` program, for want of a phone. Each device is a folder, and its shell is this machine's.

Its flags and messages follow adb 1.0.41. A device's `device.json` says what it is and what is wrong with it.
"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

DEVICE_TMP = "/data/local/tmp"


def main(bench, words):
    with (bench / "calls").open("a") as log:
        print(json.dumps(words), file=log)
    parser = argparse.ArgumentParser(add_help=False)
    for flag in ("-H", "-P", "-s"):
        parser.add_argument(flag)
    parser.add_argument("command", choices=["devices", "shell", "push"])
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    given = parser.parse_args(words)
    devices = {path.parent.name: json.loads(path.read_text()) for path in sorted(bench.glob("*/device.json"))}
    if given.command == "devices":
        print("List of devices attached", *(f"{serial}\t{d['state']}" for serial, d in devices.items()), "", sep="\n")
        return
    if given.s not in devices:
        sys.exit(f"error: device '{given.s}' not found")
    device, folder = devices[given.s], bench / given.s
    if device["state"] != "device":
        sys.exit(f"error: device {device['state']}")
    if device.get("hangs") == given.command:
        time.sleep(600)
    if given.command == "push":
        push(device, Path(given.rest[0]), Path(given.rest[1].replace(DEVICE_TMP, str(folder / "tmp"))))
        return
    script = " ".join(word for word in given.rest if word not in ("-n", "-T"))  # adb joins words and quotes nothing
    if device.get("drops", "\0") in script:
        return
    environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "DEVICE": str(folder)}
    if os.fork() == 0:
        os.setsid()  # what runs on a phone outlives whoever started it
        os.execve("/bin/sh", ["sh", "-c", script.replace(DEVICE_TMP, str(folder / "tmp"))], environment)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


def push(device, source, destination):
    if device.get("push") == "no space":
        print(f"adb: error: failed to copy '{source}' to '{destination}': remote No space left on device")
        sys.exit(1)
    shutil.copyfile(source, destination)
    if device.get("push") == "cut":
        os.truncate(destination, source.stat().st_size // 2)
    print(f"{source}: 1 file pushed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
