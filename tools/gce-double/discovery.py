"""Holding requests and replies to Google's own description of the API."""

import base64
import json
import re
from pathlib import Path

DOCUMENT = json.loads(Path(__file__).with_name("compute-v1.json").read_text())
TYPES = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int, "number": (int, float), "any": object}


class Violation(Exception):
    pass


def match(verb, path, query, body):
    """Returns the name of the request's method, and all its parameters."""
    for name, method in DOCUMENT["methods"].items():
        found = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", method["path"]), path)
        if not found or method["httpMethod"] != verb:
            continue
        known, given = DOCUMENT["parameters"] | method["parameters"], query | found.groupdict()
        for key in given.keys() | {key for key, it in known.items() if it.get("required")}:
            if key not in known or key not in given or not re.fullmatch(known[key].get("pattern", ".*"), given[key]):
                raise Violation(f"{name}: parameter {key} is unknown, missing or malformed")
        if "request" in method:
            check(body, method["request"], name, name)
        elif body is not None:
            raise Violation(f"{name} takes no body")
        return name, given
    raise Violation(f"no method is {verb} {path}")


def check_reply(name, reply):
    check(reply, DOCUMENT["methods"][name]["response"], f"the reply of {name}")


def check(value, schema, place, request=None):
    schema = DOCUMENT["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if not isinstance(value, TYPES[schema["type"]]) or value not in schema.get("enum", [value]):
        raise Violation(f"{place}: {value!r} is not of its type")
    if isinstance(value, str):
        if not re.fullmatch(r"\d+" if schema.get("format") in ("int64", "uint64") else schema.get("pattern", "(?s).*"), value):
            raise Violation(f"{place}: {value!r} is malformed")
        if schema.get("format") == "byte":
            base64.urlsafe_b64decode(value)
    for item in value if isinstance(value, list) else []:
        check(item, schema["items"], f"{place}[]", request)
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        for key, inner in properties.items():
            if f"compute.{request}" in inner.get("annotations", {}).get("required", []) and key not in value:
                raise Violation(f"{place} lacks {key}")
        for key, item in value.items():
            if key not in properties and "additionalProperties" not in schema:
                raise Violation(f"{place} has no key {key}")
            check(item, properties.get(key) or schema["additionalProperties"], f"{place}.{key}", request)
