/* What `photon bench datagram-latency datagram-rate` measures, on bare sockets: UDP on loopback, and
 * Unix datagram sockets. Two processes on two CPUs poll without sleeping. It prints CSV. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64, BATCHES = 101, LONGEST = 1024, PATIENCE_SECONDS = 60 };
/* A datagram's first byte: what its receiver does. */
enum { TAKE, ECHO, ANSWER, STOP };

struct end {
    int socket;
    struct sockaddr_storage address;
    socklen_t length;
};

static char bytes[LONGEST];

static void require(int fine, const char *what)
{
    if (!fine)
        perror(what), exit(1);
}

/* The kernel chooses the address. */
static struct end open_end(int family)
{
    struct end end = {socket(family, SOCK_DGRAM | SOCK_NONBLOCK, 0), {0}, sizeof end.address};
    struct sockaddr_in any = {.sin_family = family, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = family == AF_INET ? sizeof any : sizeof any.sin_family;
    require(!bind(end.socket, (struct sockaddr *)&any, length), "bind");
    require(!getsockname(end.socket, (struct sockaddr *)&end.address, &end.length), "getsockname");
    return end;
}

/* Runs on the CPU with this index among those that are allowed. */
static void pin(const cpu_set_t *allowed, int index)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, allowed) && index-- == 0)
            CPU_SET(cpu, &one);
    require(!sched_setaffinity(0, sizeof one, &one), "it needs two CPUs");
}

static void put(const struct end *from, const struct end *to, int order, size_t size)
{
    bytes[0] = (char)order;
    while (sendto(from->socket, bytes, size, 0, (const struct sockaddr *)&to->address, to->length) < 0)
        require(errno == EAGAIN, "sendto");
}

static size_t take(const struct end *own)
{
    ssize_t size;
    while ((size = recv(own->socket, bytes, sizeof bytes, 0)) < 0)
        require(errno == EAGAIN, "recv");
    return (size_t)size;
}

static double nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median time of so many datagrams and their answer. */
static double measure(const struct end ends[2], int window, size_t size)
{
    double times[BATCHES];
    int rounds = 1024 / window;
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = nanoseconds();
        for (int round = 0; round < rounds; round++) {
            for (int sent = 1; sent < window; sent++)
                put(&ends[0], &ends[1], TAKE, size);
            put(&ends[0], &ends[1], window == 1 ? ECHO : ANSWER, size);
            take(&ends[0]);
        }
        times[batch] = (nanoseconds() - start) / rounds;
    }
    qsort(times, BATCHES, sizeof *times, ascending);
    return times[BATCHES / 2];
}

static void compare(int family, const char *name, const cpu_set_t *allowed)
{
    struct end ends[2] = {open_end(family), open_end(family)};
    fflush(stdout);
    pid_t child = fork();
    require(child >= 0, "fork");
    pin(allowed, child == 0);
    /* Nothing is sent again, so a loss ends the run. */
    alarm(PATIENCE_SECONDS);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (size_t size; size = take(&ends[1]), bytes[0] != STOP;)
            if (bytes[0] != TAKE)
                put(&ends[1], &ends[0], TAKE, bytes[0] == ECHO ? size : 8);
        _exit(0);
    }
    for (size_t size = 8; size <= LONGEST; size *= LONGEST / 8) {
        printf("datagram-latency,%s,%zu,ns,%.0f\n", name, size, measure(ends, 1, size) / 2);
        printf("datagram-rate,%s,%zu,M/s,%.3f\n", name, size, WINDOW * 1e3 / measure(ends, WINDOW, size));
    }
    put(&ends[0], &ends[1], STOP, 1);
    waitpid(child, NULL, 0);
}

int main(void)
{
    cpu_set_t allowed;
    require(!sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
    compare(AF_INET, "bare UDP", &allowed);
    compare(AF_UNIX, "bare Unix socket", &allowed);
    return 0;
}
