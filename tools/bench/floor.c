// The least that an ADD can cost: a plugin that makes only the system calls without which the pod would not work.
//
// It knows only the all-in-one configs of pod-setup. It checks no input, keeps no record, undoes nothing after a
// failure, and has no lease file for another program to read, so it is a yardstick and not a plugin.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_ether.h>
#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/pkt_cls.h>
#include <linux/rtnetlink.h>
#include <linux/tc_act/tc_mirred.h>
#include <linux/veth.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define CREATE (NLM_F_CREATE | NLM_F_EXCL)
#define POD_PORT 8080
#define BYTES_PER_SECOND 1000000
#define BURST_BYTES 16000
#define RULES                                                                                                          \
    "nft 'table ip floor { map ports { type inet_service : ipv4_addr . inet_service; };"                               \
    " chain in { type nat hook prerouting priority -100; fib daddr type local dnat ip to tcp dport map @ports; };"     \
    " chain out { type nat hook postrouting priority 100; ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade;" \
    " ip saddr 10.244.0.0/16 ct status dnat masquerade; }; }'"

static char config[8192], requests[4096], replies[8192];
static size_t length;
static int unanswered;
static struct nlmsghdr *request;
static struct ifinfomsg last_link;
static struct rtmsg last_route;

static void *append(const void *bytes, size_t size) {
    void *place = memset(requests + length, 0, NLMSG_ALIGN(size));
    memcpy(place, bytes, size);
    length += NLMSG_ALIGN(size);
    request->nlmsg_len = requests + length - (char *)request;
    return place;
}

static void begin(int type, int flags, const void *header, size_t size) {
    request = (struct nlmsghdr *)(requests + length);
    append(&(struct nlmsghdr){.nlmsg_type = type, .nlmsg_flags = NLM_F_REQUEST | flags}, NLMSG_HDRLEN);
    append(header, size);
    unanswered += !!(flags & NLM_F_ACK);
}

static struct nlattr *put(int type, const void *value, size_t size) {
    struct nlattr *attribute = append(&(struct nlattr){NLA_HDRLEN + size, type}, NLA_HDRLEN);
    append(value, size);
    return attribute;
}

static void put_number(int type, unsigned value) { put(type, &value, sizeof value); }
static void put_text(int type, const char *text) { put(type, text, strlen(text) + 1); }

// The statement that follows writes the attributes inside this one.
#define NEST(type)                                                                                                     \
    for (struct nlattr *nest = put((type) | NLA_F_NESTED, "", 0); nest;                                                \
         nest->nla_len = requests + length - (char *)nest, nest = NULL)

// Sends all that has been written, and returns the first error.
static int exchange(int socket) {
    int error = 0;
    if (send(socket, requests, length, 0) < 0) err(1, "cannot send");
    for (length = 0; unanswered;) {
        int size = recv(socket, replies, sizeof replies, 0);
        if (size < 0) err(1, "cannot receive");
        for (struct nlmsghdr *reply = (void *)replies; NLMSG_OK(reply, size); reply = NLMSG_NEXT(reply, size)) {
            if (reply->nlmsg_type == RTM_NEWLINK) last_link = *(struct ifinfomsg *)NLMSG_DATA(reply);
            if (reply->nlmsg_type == RTM_NEWROUTE) last_route = *(struct rtmsg *)NLMSG_DATA(reply);
            if (reply->nlmsg_type != NLMSG_ERROR) continue;
            unanswered--;
            error = error ? error : -((struct nlmsgerr *)NLMSG_DATA(reply))->error;
        }
    }
    return error;
}

static void execute(int socket) {
    if ((errno = exchange(socket))) err(1, "the kernel refused");
}

static void begin_link(int type, int flags, int index, const char *name, int up) {
    struct ifinfomsg link = {.ifi_index = index, .ifi_flags = up, .ifi_change = up};
    begin(type, flags | NLM_F_ACK, &link, sizeof link);
    if (name) put_text(IFLA_IFNAME, name);
}

static void put_one_queue(void) {
    put_number(IFLA_NUM_TX_QUEUES, 1);
    put_number(IFLA_NUM_RX_QUEUES, 1);
}

static int find_link(int socket, const char *name) {
    begin_link(RTM_GETLINK, 0, 0, name, 0);
    put_number(IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    return exchange(socket) ? 0 : last_link.ifi_index;
}

static void raise_link(int index, bool has_link_local) {
    if (!has_link_local) {
        begin_link(RTM_NEWLINK, 0, index, NULL, 0);
        NEST(IFLA_AF_SPEC) NEST(AF_INET6) put(IFLA_INET6_ADDR_GEN_MODE, &(char){IN6_ADDR_GEN_MODE_NONE}, 1);
    }
    begin_link(RTM_NEWLINK, 0, index, NULL, IFF_UP);
}

// The address with this number in the pods' range.
static void put_address(int type, int family, int number) {
    unsigned char ipv4[] = {10, 244, 0, number}, ipv6[16] = {0xfd, 0, 0, 0x10, 2, 0x44, [15] = number};
    if (family == AF_INET) put(type, ipv4, sizeof ipv4);
    if (family == AF_INET6) put(type, ipv6, sizeof ipv6);
}

static void add_address(int link, int family, int number, int prefix, int flags) {
    begin(RTM_NEWADDR, CREATE | NLM_F_ACK, &(struct ifaddrmsg){family, prefix, 0, 0, link}, sizeof(struct ifaddrmsg));
    put_address(IFA_LOCAL, family, number);
    put_number(IFA_FLAGS, IFA_F_NODAD | flags);
}

// To one address on the link, or with 0 to everywhere by the gateway.
static void add_route(int link, int family, int number) {
    int scope = number ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE;
    struct rtmsg route = {family, number ? 32 : 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, scope, RTN_UNICAST, 0};
    begin(RTM_NEWROUTE, CREATE | NLM_F_ACK, &route, sizeof route);
    put_address(number ? RTA_DST : RTA_GATEWAY, family, number ? number : 1);
    put_number(RTA_OIF, link);
}

static void begin_tc(int type, int link, unsigned handle, unsigned parent, unsigned info, const char *kind) {
    struct tcmsg place = {.tcm_ifindex = link, .tcm_handle = handle, .tcm_parent = parent, .tcm_info = info};
    begin(type, CREATE | NLM_F_ACK, &place, sizeof place);
    put_text(TCA_KIND, kind);
}

static void add_bucket(int link) {
    struct tc_tbf_qopt bucket = {.rate = {.linklayer = TC_LINKLAYER_ETHERNET, .rate = BYTES_PER_SECOND}, .limit = 41000};
    begin_tc(RTM_NEWQDISC, link, 1 << 16, TC_H_ROOT, 0, "tbf");
    NEST(TCA_OPTIONS) {
        put(TCA_TBF_PARMS, &bucket, sizeof bucket);
        put_number(TCA_TBF_BURST, BURST_BYTES);
    }
}

static void add_limits(int node, int link, const char *ifb_name) {
    begin_link(RTM_NEWLINK, CREATE, 0, ifb_name, 0);
    NEST(IFLA_LINKINFO) put_text(IFLA_INFO_KIND, "ifb");
    execute(node);
    int ifb = find_link(node, ifb_name);
    add_bucket(ifb);
    raise_link(ifb, false);
    add_bucket(link);
    begin_tc(RTM_NEWQDISC, link, TC_H_MAJ(TC_H_INGRESS), TC_H_INGRESS, 0, "ingress");
    begin_tc(RTM_NEWTFILTER, link, 0, TC_H_MAJ(TC_H_INGRESS), 1 << 16 | htons(ETH_P_ALL), "u32");
    struct tc_mirred redirect = {.action = TC_ACT_STOLEN, .eaction = TCA_EGRESS_REDIR, .ifindex = ifb};
    NEST(TCA_OPTIONS) {
        put(TCA_U32_SEL, (char[32]){TC_U32_TERMINAL, 0, 1}, 32);
        NEST(TCA_U32_ACT) NEST(1) {
            put_text(TCA_ACT_KIND, "mirred");
            NEST(TCA_ACT_OPTIONS) put(TCA_MIRRED_PARMS, &redirect, sizeof redirect);
        }
    }
}

static int number_after(const char *text) { return atoi(strstr(config, text) + strlen(text)); }

// With 0 for the pod's number, it deletes the host port.
static void set_host_port(int number) {
    int netfilter = socket(AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER);
    struct nfgenmsg batch = {.res_id = htons(NFNL_SUBSYS_NFTABLES)}, table = {.nfgen_family = NFPROTO_IPV4};
    begin(NFNL_MSG_BATCH_BEGIN, 0, &batch, sizeof batch);
    begin(NFNL_SUBSYS_NFTABLES << 8 | (number ? NFT_MSG_NEWSETELEM : NFT_MSG_DELSETELEM), NLM_F_ACK, &table, sizeof table);
    put_text(NFTA_SET_ELEM_LIST_TABLE, "floor");
    put_text(NFTA_SET_ELEM_LIST_SET, "ports");
    unsigned char target[8] = {10, 244, 0, number, POD_PORT >> 8, POD_PORT & 0xff};
    NEST(NFTA_SET_ELEM_LIST_ELEMENTS) NEST(NFTA_LIST_ELEM) {
        NEST(NFTA_SET_ELEM_KEY) put(NFTA_DATA_VALUE, &(uint16_t){htons(number_after("\"hostPort\": "))}, 2);
        if (number) NEST(NFTA_SET_ELEM_DATA) put(NFTA_DATA_VALUE, target, sizeof target);
    }
    begin(NFNL_MSG_BATCH_END, 0, &batch, sizeof batch);
    execute(netfilter);
}

// Gives the first number that `from` holds to `to`. 0 holds those that are free.
static int move_lease(unsigned from, unsigned to) {
    unsigned holders[255] = {0};
    int file = open("/var/lib/floor-leases", O_RDWR | O_CREAT, 0600), number = 2;
    if (flock(file, LOCK_EX) || read(file, holders, sizeof holders) < 0) err(1, "cannot read the leases");
    while (number < 255 && holders[number] != from) number++;
    if (number == 255 || pwrite(file, &to, sizeof to, number * sizeof to) < 0) errx(1, "there is no such lease");
    close(file);
    return number;
}

static void set_sysctl(const char *path, const char *value) {
    if (write(open(path, O_WRONLY), value, 1) < 0) err(1, "cannot write %s", path);
}

static int make_bridge(int node, int prefix, bool is_dual, bool is_full) {
    set_sysctl("/proc/sys/net/ipv4/ip_forward", "1");
    begin_link(RTM_NEWLINK, CREATE, 0, "cni0", 0);
    put(IFLA_ADDRESS, "\2floor", ETH_ALEN);
    NEST(IFLA_LINKINFO) put_text(IFLA_INFO_KIND, "bridge");
    execute(node);
    int bridge = find_link(node, "cni0");
    if (is_dual) set_sysctl("/proc/sys/net/ipv6/conf/cni0/accept_dad", "0");
    raise_link(bridge, true);
    add_address(bridge, AF_INET, 1, prefix, 0);
    if (is_dual) add_address(bridge, AF_INET6, 1, 64, 0);
    execute(node);
    if (is_full && system(RULES)) errx(1, "nft has failed");
    return bridge;
}

int main(void) {
    for (int size = 0, count; (count = read(0, config + size, sizeof config - 1 - size)) > 0;) size += count;
    bool is_dual = strstr(config, "fd00:"), is_full = strstr(config, "ipMasq"), is_bridged = strstr(config, "isGateway");
    unsigned holder = 1 + strtoul(getenv("CNI_CONTAINERID"), NULL, 16);
    int node = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), prefix = number_after("10.244.0.0/");
    char name[IFNAMSIZ], ifb_name[IFNAMSIZ];
    sprintf(name, "veth%u", holder);
    sprintf(ifb_name, "ifb%u", holder + 100);
    if (!strcmp(getenv("CNI_COMMAND"), "DEL")) {
        if (is_full) set_host_port(0);
        if (is_full) begin_link(RTM_DELLINK, 0, 0, ifb_name, 0);
        begin_link(RTM_DELLINK, 0, 0, name, 0);
        execute(node);
        return !move_lease(holder, 0);
    }

    int number = move_lease(0, holder), bridge = is_bridged ? find_link(node, "cni0") : 0;
    if (is_bridged && !bridge) bridge = make_bridge(node, prefix, is_dual, is_full);
    int netns = open(getenv("CNI_NETNS"), O_RDONLY);
    begin_link(RTM_NEWLINK, CREATE, 0, name, 0);
    if (bridge) put_number(IFLA_MASTER, bridge);
    put_one_queue();
    NEST(IFLA_LINKINFO) {
        put_text(IFLA_INFO_KIND, "veth");
        NEST(IFLA_INFO_DATA) NEST(VETH_INFO_PEER) {
            append(&(struct ifinfomsg){0}, sizeof(struct ifinfomsg));
            put_text(IFLA_IFNAME, "eth0");
            put_number(IFLA_NET_NS_FD, netns);
            put_one_queue();
        }
    }
    execute(node);
    int outer = find_link(node, name);
    if (is_full) {
        set_host_port(number);
        add_limits(node, outer, ifb_name);
        begin_link(RTM_NEWLINK, 0, outer, NULL, 0);
        NEST(IFLA_LINKINFO) NEST(IFLA_INFO_SLAVE_DATA) put(IFLA_BRPORT_MODE, &(char){1}, 1);
    }
    raise_link(outer, false);
    if (!bridge) add_address(outer, AF_INET, 1, 32, 0);
    if (!bridge) add_route(outer, AF_INET, number);
    execute(node);

    if (setns(netns, CLONE_NEWNET)) err(1, "cannot enter the pod");
    int pod = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), inner = find_link(pod, "eth0");
    raise_link(1, true);
    raise_link(inner, is_dual);
    add_address(inner, AF_INET, number, prefix, bridge ? 0 : IFA_F_NOPREFIXROUTE);
    if (!bridge) add_route(inner, AF_INET, 1);
    add_route(inner, AF_INET, 0);
    if (is_dual) add_address(inner, AF_INET6, number, 64, 0);
    if (is_dual) add_route(inner, AF_INET6, 0);
    execute(pod);
    // Until the kernel has acted on both carriers, and on the address, the pod's first packet would be lost.
    while (!find_link(node, name) || !(last_link.ifi_flags & IFF_RUNNING)) sched_yield();
    while (!find_link(pod, "eth0") || !(last_link.ifi_flags & IFF_RUNNING)) sched_yield();
    while (is_dual) {
        begin(RTM_GETROUTE, NLM_F_ACK, &(struct rtmsg){.rtm_family = AF_INET6}, sizeof(struct rtmsg));
        put_address(RTA_DST, AF_INET6, number);
        if (!exchange(pod) && last_route.rtm_type == RTN_LOCAL) break;
        sched_yield();
    }
    printf("{\"ips\": [{\"address\": \"10.244.0.%d/%d\", \"gateway\": \"10.244.0.1\"}", number, prefix);
    if (is_dual) printf(", {\"address\": \"fd00:10:244::%x/64\", \"gateway\": \"fd00:10:244::1\"}", number);
    puts("]}");
}
