# shellcheck shell=bash
# Source inside the guest: rxe1 (10.9.0.1, va) and rxe2 (10.9.0.2, vb) joined by a veth pair.
# Both addresses are local, so routing rules must force their traffic onto the wire.
link_end() {
    local netdev=$1 here=$2 there=$3
    echo 1 >"/proc/sys/net/ipv4/conf/$netdev/accept_local"
    ip addr add "10.9.0.$here/24" dev "$netdev"
    ip link set "$netdev" up
    ip route add "10.9.0.$there" dev "$netdev" table "1$here"
    ip rule add pref 10 iif lo from "10.9.0.$here" to "10.9.0.$there" lookup "1$here"
    rdma link add "rxe$here" type rxe netdev "$netdev"
}
ip link add va type veth peer name vb
ip rule add pref 100 lookup local
ip rule del pref 0
link_end va 1 2
link_end vb 2 1
