// Times traffic between pods for packet_path.py. One thread plays both pods, so the kernel does all of a packet's work
// inside the call that sends it, and the time on the clock is CPU time.
//
// usage: packets WORK ROUNDS (CLIENT-NETNS SERVER-NETNS ADDRESS PORT)...
// Prints a line for each round, with the nanoseconds that one unit of the work took on each path.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SERVER_PORT "8080"
#define MESSAGE_BYTES 64
#define MOST_PATHS 8
#define MOST_CONNECTIONS 100
// The kernel tunes each connection a little differently, so none is kept for longer than this.
#define ROUNDS_PER_CONNECTION 20

struct connection {
    int client, server;
    // Where a server of UDP is.
    struct sockaddr_storage address;
};

struct path {
    int client_netns, server_netns, listener, next;
    struct addrinfo *to;
    struct connection connections[MOST_CONNECTIONS];
};

struct work {
    const char *name;
    int socket_type, connections, units_per_sample;
    void (*unit)(struct path *, const struct work *);
};

static char block[128 << 10];

static long check(long result, const char *what) {
    if (result < 0) err(1, "cannot %s", what);
    return result;
}

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void carry(int from, int to) {
    check(send(from, block, MESSAGE_BYTES, 0), "send");
    if (recv(to, block, MESSAGE_BYTES, MSG_WAITALL) != MESSAGE_BYTES) err(1, "cannot receive");
}

static int open_socket(struct path *path) {
    return check(socket(path->to->ai_family, path->to->ai_socktype, 0), "open a socket");
}

static struct connection open_connection(struct path *path) {
    struct connection ends = {.client = open_socket(path)};
    if (path->to->ai_socktype == SOCK_STREAM) {
        check(connect(ends.client, path->to->ai_addr, path->to->ai_addrlen), "connect");
        ends.server = check(accept(path->listener, NULL, NULL), "accept");
        return ends;
    }
    check(setns(path->server_netns, CLONE_NEWNET), "enter the server's namespace");
    ends.server = open_socket(path);
    check(bind(ends.server, path->to->ai_addr, path->to->ai_addrlen), "bind");
    check(getsockname(ends.server, (struct sockaddr *)&ends.address, &(socklen_t){sizeof ends.address}), "name it");
    check(setns(path->client_netns, CLONE_NEWNET), "enter the client's namespace");
    return ends;
}

static void close_connection(struct connection ends) {
    close(ends.client);
    close(ends.server);
}

static void round_trip(struct path *path, const struct work *) {
    carry(path->connections[0].client, path->connections[0].server);
    carry(path->connections[0].server, path->connections[0].client);
}

// Each client has a flow to each server.
static void datagram(struct path *path, const struct work *work) {
    int flow = path->next++, client = path->connections[flow % work->connections].client;
    struct connection *far = &path->connections[flow / work->connections % work->connections];
    struct sockaddr_storage sender;
    socklen_t length = sizeof sender;
    check(sendto(client, block, MESSAGE_BYTES, 0, (struct sockaddr *)&far->address, path->to->ai_addrlen), "send");
    check(recvfrom(far->server, block, MESSAGE_BYTES, 0, (struct sockaddr *)&sender, &length), "receive");
    check(sendto(far->server, block, MESSAGE_BYTES, 0, (struct sockaddr *)&sender, length), "send");
    check(recv(client, block, MESSAGE_BYTES, 0), "receive");
}

static void one_block(struct path *path, const struct work *) {
    struct connection ends = path->connections[0];
    for (size_t sent = 0, received = 0; received < sizeof block;) {
        long count = sent < sizeof block ? send(ends.client, block, sizeof block - sent, MSG_DONTWAIT) : 0;
        sent += count > 0 ? count : 0;
        received += check(recv(ends.server, block, sizeof block, 0), "receive");
    }
}

static void one_connection(struct path *path, const struct work *) {
    struct connection ends = open_connection(path);
    carry(ends.client, ends.server);
    carry(ends.server, ends.client);
    close_connection(ends);
}

static const struct work WORKS[] = {
    {"round-trip", SOCK_STREAM, 1, 100, round_trip},
    {"datagram", SOCK_DGRAM, 1, 100, datagram},
    {"block", SOCK_STREAM, 1, 24, one_block},
    {"connection", SOCK_STREAM, 0, 12, one_connection},
    // Long enough for each flow to be learned again.
    {"many-flows", SOCK_DGRAM, MOST_CONNECTIONS, 100000, datagram},
};

static struct addrinfo *resolve(const char *address, const char *port, int family, int socket_type) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_PASSIVE, family, socket_type};
    if (getaddrinfo(address, port, &hints, &found)) errx(2, "an address or the port %s is wrong", port);
    return found;
}

static struct path open_path(char **words, const struct work *work) {
    struct path path = {.client_netns = check(open(words[0], O_RDONLY), "open the client's namespace")};
    path.server_netns = check(open(words[1], O_RDONLY), "open the server's namespace");
    path.to = resolve(words[2], work->socket_type == SOCK_STREAM ? words[3] : "0", AF_UNSPEC, work->socket_type);
    if (work->socket_type == SOCK_DGRAM) return path;
    struct addrinfo *any = resolve(NULL, SERVER_PORT, path.to->ai_family, SOCK_STREAM);
    check(setns(path.server_netns, CLONE_NEWNET), "enter the server's namespace");
    path.listener = open_socket(&path);
    check(setsockopt(path.listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), "reuse the port");
    check(bind(path.listener, any->ai_addr, any->ai_addrlen), "bind");
    check(listen(path.listener, 16), "listen");
    return path;
}

static void repeat(struct path *path, const struct work *work, int units) {
    while (units--) work->unit(path, work);
}

static double sample(struct path *path, const struct work *work, int round) {
    check(setns(path->client_netns, CLONE_NEWNET), "enter the client's namespace");
    if (round % ROUNDS_PER_CONNECTION == 0) {
        for (int i = 0; i < work->connections; i++) {
            if (round) close_connection(path->connections[i]);
            path->connections[i] = open_connection(path);
        }
        repeat(path, work, work->units_per_sample);
        // An agent may share this CPU.
        usleep(2000);
    }
    repeat(path, work, work->units_per_sample / 2);
    double start = now_ns();
    repeat(path, work, work->units_per_sample);
    return (now_ns() - start) / work->units_per_sample;
}

int main(int argc, char **argv) {
    const struct work *work = NULL;
    int count = (argc - 3) / 4;
    for (size_t i = 0; argc > 1 && i < sizeof WORKS / sizeof *WORKS; i++)
        if (!strcmp(WORKS[i].name, argv[1])) work = &WORKS[i];
    if (!work || count < 1 || count > MOST_PATHS) errx(2, "see the top of packets.c for the usage");

    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    check(sched_setaffinity(0, sizeof one, &one), "keep to one CPU");
    alarm(300);

    struct path paths[MOST_PATHS];
    for (int i = 0; i < count; i++) paths[i] = open_path(argv + 3 + 4 * i, work);
    for (int round = 0; round < atoi(argv[2]); round++) {
        double times[MOST_PATHS];
        for (int turn = 0; turn < count; turn++) {
            int i = (round + turn) % count;
            times[i] = sample(&paths[i], work, round);
        }
        for (int i = 0; i < count; i++) printf("%.1f%c", times[i], i + 1 < count ? ' ' : '\n');
    }
}
