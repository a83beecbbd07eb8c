"""Virtual machines with a kernel of their own, for NFS and systemd, made of QEMU."""
