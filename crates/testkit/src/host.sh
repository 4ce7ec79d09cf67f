# Furnishes a fresh network and mount namespace as a node with one uplink, then holds it open.
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs -o mode=755 lib /var/lib
mount -t sysfs sys /sys

# A new namespace inherits these from the machine, or has them on only if a module is loaded.
cd /proc/sys/net
for switch in ipv4/ip_forward ipv4/conf/*/rp_filter ipv4/conf/*/route_localnet bridge/bridge-nf-call-*; do
    if [ -e "$switch" ]; then echo 0 >"$switch"; fi
done

# Link-local addresses are given by hand, because generated ones stay unusable for a second or two.
ip -batch - <<END
netns add outside
link set lo up
link add uplink type veth peer name downlink netns outside
link set uplink addrgenmode none
link set uplink up
address add 192.0.2.2/24 dev uplink
address add 2001:db8::2/64 dev uplink nodad
address add fe80::2/64 dev uplink nodad
route add default via 192.0.2.1
route add ::/0 via 2001:db8::1
END
ip -netns outside -batch - <<END
link set lo up
link set downlink addrgenmode none
link set downlink up
address add 192.0.2.1/24 dev downlink
address add 2001:db8::1/64 dev downlink nodad
address add fe80::1/64 dev downlink nodad
END

echo ready
read -r _
