"""One side of the checkpoint race: `checkpoint.py muster|boto3 save|restore FOLDER`."""

import sys
from pathlib import Path

BUCKET, REGION = "checkpoints", "us-east-1"


def with_muster(action: str, folder: Path) -> None:
    """What a supervisor does when an attempt ends, and when the next begins."""
    from runner.node.outputs.mirror import OutputMirror

    from runner.node.paths import NodeDir
    from runner.node.supervisor.uploader import open_store

    paths = NodeDir(folder / "node").attempt("job", int(action == "restore"))
    outputs = OutputMirror(open_store(f"s3://{BUCKET}/muster", REGION), paths, 0)
    outputs.clear()
    assert outputs.restore() == paths.attempt
    if action == "save":
        (paths.output / "weights").hardlink_to(folder / "weights")
        assert not outputs.send(set, final=True)
    else:
        (paths.output / "weights").rename(folder / "restored")


def with_boto3(action: str, folder: Path) -> None:
    import boto3

    s3 = boto3.client("s3", REGION)
    if action == "save":
        s3.upload_file(str(folder / "weights"), BUCKET, "boto3")
    else:
        s3.download_file(BUCKET, "boto3", str(folder / "restored"))


if __name__ == "__main__":
    {"muster": with_muster, "boto3": with_boto3}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
