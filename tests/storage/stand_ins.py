"""Servers for the stores that have no emulator. They show that we drive the real clients well, and no more."""

import json
import re
from collections import defaultdict


def application(handle):
    """`handle` returns a status, and perhaps a body and headers."""
    from werkzeug import Request, Response

    def respond(status, body=b"", headers=()):
        is_json = isinstance(body, dict)
        kind = "application/json" if is_json else "application/octet-stream"
        return Response(json.dumps(body) if is_json else body, status, dict(headers), content_type=kind)

    return Request.application(lambda request: respond(*handle(request)))


def listing(files, prefix):
    """The sizes of the files directly under `prefix`, and the folders there."""
    below = [name.removeprefix(prefix) for name in list(files) if name.startswith(prefix)]
    sizes = {name: len(files[prefix + name]) for name in below if "/" not in name}
    return sizes, {name.partition("/")[0] for name in below if "/" in name}


def files_api(volume):
    """Databricks' Files API."""
    files, missing = {}, (404, {"error_code": "NOT_FOUND", "message": "missing"})

    def handle(request):
        if not (match := re.fullmatch(r"/api/2.0/fs/(files|directories)(.*)", request.path)):
            return 200, {}
        what, path = match.groups()
        if not f"{path}/".startswith(f"{volume}/"):
            return missing
        if what == "directories":
            sizes, folders = listing(files, f"{path}/")
            entries = [{"name": name, "file_size": size, "is_directory": False} for name, size in sizes.items()]
            entries += [{"name": name, "is_directory": True} for name in folders]
            return (200, {"contents": entries}) if entries or path == volume else missing
        if request.method == "PUT":
            data = request.get_data()
            if request.args["overwrite"] == "false" and files.setdefault(path, data) is not data:
                return 409, {"error_code": "ALREADY_EXISTS", "message": "exists"}
            files[path] = data
            return (204,)
        if request.method == "DELETE":
            return missing if files.pop(path, None) is None else (204,)
        return (200, files[path]) if path in files else missing

    return application(handle)


def object_storage(bucket):
    """OCI's Object Storage."""
    files, parts, missing = {}, defaultdict(dict), (404, {"code": "ObjectNotFound", "message": "missing"})
    headers = dict.fromkeys(["etag", "last-modified", "accept-ranges", "version-id", "storage-tier"], "x")

    def handle(request):
        if not (parsed := re.fullmatch(r"/n/\w+/b/([^/]+)/([ou])/?(.*)", request.path)):
            return 400, {"code": "InvalidParameter", "message": "unknown"}  # the client would retry a 500 for minutes
        asked, what, name = parsed.groups()
        data = request.get_data()
        if asked != bucket:
            return 404, {"code": "BucketNotFound", "message": "missing"}
        match what, request.method, bool(name):
            case "u", "POST", False:
                return 200, {"uploadId": "upload"}
            case "u", "PUT", True:
                parts[name][int(request.args["uploadPartNum"])] = data
            case "u", "POST", True:
                files[name] = b"".join(parts[name][part["partNum"]] for part in json.loads(data)["partsToCommit"])
            case "o", "GET", False:
                sizes, folders = listing(files, prefix := request.args.get("prefix", ""))
                objects = [{"name": prefix + name, "size": size} for name, size in sizes.items()]
                return 200, {"objects": objects, "prefixes": [f"{prefix}{name}/" for name in folders]}
            case "o", "PUT", True:
                if "if-none-match" in request.headers and files.setdefault(name, data) is not data:
                    return 412, {"code": "IfNoneMatchFailed", "message": "exists"}
                files[name] = data
            case "o", "DELETE", True:
                return missing if files.pop(name, None) is None else (204,)
            case "o", _, True:
                span = slice(*request.range.ranges[0]) if request.range else slice(None)
                return (200, files[name][span], headers) if name in files else missing
        return 200, b"", headers

    return application(handle)


def write_oci_config(file):
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    file.with_suffix(".pem").write_bytes(pem + b"OCI_API_KEY")
    file.write_text(
        f"[DEFAULT]\nuser=ocid1.user.oc1..dummy\ntenancy=ocid1.tenancy.oc1..dummy\nregion=us-ashburn-1\n"
        f"fingerprint={':'.join(['00'] * 16)}\nkey_file={file.with_suffix('.pem')}\n"
    )
