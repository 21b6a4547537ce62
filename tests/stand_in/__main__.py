"""Runs a command on GPUs that are not there: python -m tests.stand_in 90 truexec build model.onnx"""

import argparse
import os

from . import environment

parser = argparse.ArgumentParser(prog="python -m tests.stand_in", description=__doc__)
parser.add_argument("--driver", default="13.0", help="the CUDA release that the driver supports")
parser.add_argument("--log", action="store_true", help="print each load, tensor map and launch")
parser.add_argument("architectures", help="each GPU's, as in 90 or 80,120")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("name a command to run")

os.environ |= environment([int(text) for text in arguments.architectures.split(",")], arguments.driver)
if arguments.log:
    os.environ["STAND_IN_LOG"] = "/dev/stderr"
os.execvp(arguments.command[0], arguments.command)
