"""The guests' self-test, for a test file that has booted them anyway."""


def check_guests(guests):
    """Assert that two live guests have their disks, their link and the shared folder."""
    one, other = guests.names[:2]
    folder = guests.shared / "self-test"
    folder.mkdir(mode=0o700)
    (folder / "file").write_text("host\n")
    facts = guests.run(
        one,
        f"""set -e
        id -un; hostname; sudo -n id -un
        cat {folder}/file
        echo guest >{folder}/new && mv {folder}/new {folder}/file
        stat -Lc '%U %m' /var/lib/muster/scratch/
        head -c 7 </dev/tcp/{guests.address(other)}/22; echo
        ip route show default""",
    )
    assert facts.stdout.splitlines() == [
        "ubuntu",
        one,
        "root",
        "host",
        "ubuntu /mnt/instance-storage",
        "SSH-2.0",
    ], facts.stdout
    assert (folder / "file").read_text() == "guest\n"
    assert guests.run(other, f"cat {folder}/file && rm -r {folder}").stdout == "guest\n"
