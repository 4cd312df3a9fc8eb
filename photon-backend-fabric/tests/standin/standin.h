/*
 * A stand-in for a libfabric that has the providers efa, cxi, opx and psm3. It is for tests only.
 *
 * Each operation travels in packets over the real libfabric's TCP provider, on loopback, and the
 * target carries it out by its provider's rules when it polls. Those rules are read from the
 * providers' source and manuals. What a correct caller may meet, such as a full queue or a key in
 * use, is an error code. Whatever else the real provider refuses or dies of ends the process.
 *
 *   FABRIC_STANDIN_PROVIDERS      the providers to list, such as "cxi"; unset, all
 *   FABRIC_STANDIN_REGISTRATIONS  how many regions cxi opens to peers at once; unset, 1024
 */
#pragma once
#define _GNU_SOURCE

#include <netinet/in.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum provider { EFA, CXI, OPX, PSM3 };

/* What a provider answers to fi_getinfo on one of its fabrics. */
struct profile {
    enum provider provider;
    const char *name, *fabric;
    /* Formats a card's number. */
    const char *domain;
    int cards;
    uint64_t gigabits;
    uint32_t address_format;
    uint64_t caps, mode;
    int mr_mode;
    size_t key_size, cq_data_size, inject_size, max_msg_size, queue_size;
    /* The longest write that keeps its order, if that is asked for. */
    size_t ordered_size;
    /* Whether a target takes transfers only from peers whose address it has inserted. */
    bool direct;
};

/* The variables, which libfabric reads for the first question in a process. */
extern struct variables {
    bool fork_safe, unsolicited_writes;
    long connect_timeout, registrations;
} variables;

/* What standin_count tells, for the whole process. */
extern struct counts {
    /* Regions that are open to peers now, and how many have ever had a key of cxi's fast kind. */
    uint64_t registrations, small_keys;
    /* Transfers for which cxi looked the buffer up, though it was given a descriptor. */
    uint64_t ignored_descriptors;
    /* Writes that have overtaken an earlier one. */
    uint64_t reordered;
    /* The longest chain of packets in which each was posted after the last had arrived. */
    uint64_t crossings;
} counts;

uint64_t standin_count(const char *name);

struct fabric {
    struct fid_fabric fid;
    const struct profile *profile;
};

enum { BUCKETS = 256 };

struct domain {
    struct fid_domain fid;
    const struct profile *profile;
    bool takes_descriptors;
    struct region *by_key[BUCKETS];
};

/* It is never freed, so that a stale descriptor can be told. */
struct region {
    struct fid_mr fid;
    struct domain *domain;
    struct endpoint *endpoint;
    char *start;
    size_t len;
    uint64_t access;
    bool enabled, closed;
    struct region *next;
};

struct completion {
    struct fi_cq_data_entry entry;
    int error;
    struct completion *next;
};

struct queue {
    struct fid_cq fid;
    struct endpoint *endpoint;
    struct completion *first, **last;
    size_t len, size;
};

struct events {
    struct fid_eq fid;
    size_t errors;
};

struct addresses {
    struct fid_av fid;
    struct endpoint *endpoint;
};

struct peer {
    struct sockaddr_in name;
    fi_addr_t on_wire;
    /* Its packets that the wire holds. */
    size_t sending;
    bool inserted, greeted, heard, connected, dead;
    /* Oldest first. */
    struct operation *operations;
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    struct queue *queue;
    struct events *events;
    struct wire *wire;
    struct sockaddr_in name;
    uint64_t caps;
    bool ordered, has_addresses, takes_descriptors;
    /* By fi_addr_t. */
    struct peer **peers;
    size_t peer_count, open, bound_regions;
    /* Its own part of counts.crossings. */
    uint64_t crossings;
    unsigned seed;
    struct endpoint *next;
};

enum kind { HELLO, WRITE, READ, ADD, SWAP, ANSWER };
enum { PIECE = 32 << 10 };

struct header {
    struct sockaddr_in from;
    enum kind kind;
    int error;
    bool has_immediate;
    /* The packet brings len bytes at offset, of the transfer's total. */
    uint64_t id, key, address, total, offset, len, crossings;
    /* An immediate, or an atomic's operand and what it compares with. */
    uint64_t data, compare;
};

struct packet {
    struct fi_context2 context;
    /* Where it goes, unless it is a receive. */
    struct peer *peer;
    struct packet *next;
    struct header header;
    char bytes[PIECE];
};

/* One lock covers everything. This holds it until the end of the block. */
#define LOCKED pthread_mutex_t *held __attribute__((cleanup(unlock))) = lock()
pthread_mutex_t *lock(void);
void unlock(pthread_mutex_t **held);

/* Ends the process unless the rule is kept. */
#define REQUIRE(profile, kept, ...) ((kept) ? (void)0 : breach((profile)->fabric, __VA_ARGS__))
_Noreturn void breach(const char *who, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define NEW(type) ((type *)calloc(1, sizeof(type)))

/* providers.c */
const struct profile *profile_of(const char *fabric);

/* objects.c */
extern struct endpoint *endpoints;
struct region *find_region(struct domain *domain, uint64_t key);
struct peer *find_peer(struct endpoint *endpoint, const struct sockaddr_in *name, fi_addr_t *number);
void report(struct queue *queue, struct fi_cq_data_entry entry, int error);

/* transfers.c */
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_atomic atomic_calls;
void progress(struct endpoint *endpoint);
void drain(struct endpoint *endpoint);
void take(struct endpoint *endpoint, const struct packet *packet);

/* wire.c */
void *real(const char *name, const char *version);
void wire_open(struct endpoint *endpoint);
void wire_close(struct endpoint *endpoint);
fi_addr_t wire_insert(struct endpoint *endpoint, const struct sockaddr_in *name);
bool wire_send(struct endpoint *endpoint, struct peer *peer, const struct header *header, const void *bytes);
bool wire_poll(struct endpoint *endpoint);
