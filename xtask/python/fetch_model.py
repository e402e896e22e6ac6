#!/usr/bin/env python3
"""Prints, as a JSON string, the folder of a Hub model in the standard cache, downloading it if need be."""

import argparse
import json

import huggingface_hub

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    wanted = ["*.json", "*.jinja", "model*.safetensors"]
    name = parser.parse_args().name
    print(json.dumps(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")))
