# shellcheck shell=dash disable=SC2154  # the settings assign `name`, `address`, `peers` and `shared`
# Makes the image into one guest. The initramfs reads it before systemd starts, with the root disk
# at /root and the guest's own files at /seed.

# shellcheck source=/dev/null
. /seed/settings

echo "$name" >/root/etc/hostname
tr -d - </proc/sys/kernel/random/uuid >/root/etc/machine-id
cp /seed/hosts /root/etc/hosts
cp /seed/host_key /root/etc/ssh/ssh_host_ed25519_key
chmod 600 /root/etc/ssh/ssh_host_ed25519_key
mkdir /root/home/ubuntu/.ssh
cp /seed/authorized_keys /root/home/ubuntu/.ssh/
chown -R 1000:1000 /root/home/ubuntu/.ssh

# eth0 carries SSH from the host. Each further interface is a cable to one peer.
echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
number=0
for peer in $peers; do
    number=$((number + 1))
    ip address add "$address/32" dev "eth$number"
    ip link set "eth$number" up
    ip route add "$peer" dev "eth$number"
done
ip address add "$address/32" dev lo

# What a node's boot script leaves.
mkdir -p /root/mnt/instance-storage /root/var/lib/muster
mount -t ext4 -o noatime,noinit_itable /dev/vdb /root/mnt/instance-storage
mkdir /root/mnt/instance-storage/muster
chown 1000:1000 /root/mnt/instance-storage/muster
ln -s /mnt/instance-storage/muster /root/var/lib/muster/scratch
date -u +%FT%TZ >/root/var/lib/muster/ready

mkdir -p "/root$shared"
mount -t 9p -o trans=virtio,version=9p2000.L,cache=none,msize=262144 shared "/root$shared"
