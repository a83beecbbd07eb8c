#!/bin/bash
# Runs inside a new host: accounts, keys, names and stand-ins.
# Reads PUBLIC_KEY, HOSTS, SSHD_CONFIG, STAND_IN and STAND_IN_NAMES from the environment.
set -eu

replace() {
    rm -f "$1"
    printf '%s\n' "$2" >"$1"
}

replace /etc/hostname "$HOSTNAME"
replace /etc/hosts "$HOSTS"
replace /etc/resolv.conf ""

# The real /root may hold Python, so it stays, but it is nobody's home.
chmod o+x /root
sed -i -e '/^ubuntu:/d' -e 's|^root:.*|root:x:0:0:root:/home/node:/bin/bash|' /etc/passwd
sed -i -e '/^ubuntu:/d' -e 's|^root:[^:]*:|root:*:|' /etc/shadow
sed -i '/^ubuntu:/d' /etc/group
echo 'ubuntu:x:1900:1900::/home/ubuntu:/bin/bash' >>/etc/passwd
echo 'ubuntu:*:20000::::::' >>/etc/shadow
echo 'ubuntu:x:1900:' >>/etc/group
rm -rf /home/ubuntu
for home in /home/node /home/ubuntu; do
    mkdir -p "$home/.ssh"
    replace "$home/.ssh/authorized_keys" "$PUBLIC_KEY"
    replace "$home/.profile" "export PATH='$PATH'"
done
chown -R ubuntu:ubuntu /home/ubuntu

rm -rf /etc/ssh/ssh_host_* /etc/ssh/sshd_config.d
mkdir -p /run/sshd /etc/ssh/sshd_config.d /usr/local/sbin /var/lib/rig/stand-ins
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
replace /etc/ssh/sshd_config "$SSHD_CONFIG"

replace /var/lib/rig/stand-in "$STAND_IN"
chmod 755 /var/lib/rig/stand-in
install -m 666 /dev/null /var/lib/rig/calls
for name in $STAND_IN_NAMES; do
    ln -sf /var/lib/rig/stand-in "/usr/local/sbin/$name"
    for path in {/usr,}/{bin,sbin}/"$name"; do
        if [ -e "$path" ]; then ln -sf /var/lib/rig/stand-in "$path"; fi
    done
done
