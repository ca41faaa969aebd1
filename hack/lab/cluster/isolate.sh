# Sourced by `inside`. Makes the host's files, sysfs and sysctls read-only, and gives the lab its own /dev.

# /run first and with -n, or mount(8) would create /run/mount on the host.
for directory in /run /var/lib /var/log; do mount -n -t tmpfs -o mode=755 tmpfs $directory; done
mount --bind "$STATE" "$STATE"
mkdir -p /run/k8s /run/tmp /run/dev /var/lib/kubelet
mount -o remount,bind,ro /

mount -t tmpfs -o mode=755 tmpfs /run/dev
for node in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 kmsg:1:3; do
    IFS=: read -r name major minor <<<"$node"
    mknod -m 666 "/run/dev/$name" c "$major" "$minor"
done
mkdir /run/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
ln -s pts/ptmx /run/dev/ptmx
ln -s /proc/self/fd /run/dev/fd
mount --move /run/dev /dev

mount --bind /sys /sys
mount -o remount,bind,ro /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while IFS=: read -r _ name _; do
    [ -n "$name" ] || continue
    mkdir "/sys/fs/cgroup/${name#name=}"
    options=$name
    [[ $name != name=* ]] || options=none,$name
    mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${name#name=}"
done </proc/self/cgroup

# The pod network needs this, and it belongs to our network namespace.
echo 1 >/proc/sys/net/ipv4/ip_forward
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
# The kubelet insists on these values, so it is shown files that hold them.
for setting in net/ipv4/ip_forward=1 vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 \
    kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=/run/k8s/sysctl-$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared / # new peer groups; unshare has cut those to the host
