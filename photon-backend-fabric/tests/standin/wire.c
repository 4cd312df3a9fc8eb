/* Carries packets, in order, over the real libfabric's TCP provider on loopback. */
#include "standin.h"

#include <dlfcn.h>

/* How many receives are posted, and how many packets to one peer the provider is given at once. */
enum { DEPTH = 16 };

struct wire {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    struct packet *receives, *spare;
};

#define MUST(call) do { \
    long code = (call); \
    if (code < 0) \
        breach("its own TCP", "%s: %s", #call, fi_strerror(-code)); \
} while (0)

static void *library;

__attribute__((constructor)) static void load(void)
{
    if (!(library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL)))
        breach("its own TCP", "%s", dlerror());
}

void *real(const char *name, const char *version)
{
    return dlvsym(library, name, version);
}

static void post_receive(struct wire *wire, struct packet *packet)
{
    MUST(fi_recv(wire->endpoint, &packet->header, sizeof packet->header + PIECE, NULL, FI_ADDR_UNSPEC, packet));
}

void wire_open(struct endpoint *endpoint)
{
    typeof(&fi_version) version = real("fi_version", "FABRIC_1.0");
    typeof(&fi_getinfo) getinfo = real("fi_getinfo", "FABRIC_1.3");
    typeof(&fi_fabric) open_fabric = real("fi_fabric", "FABRIC_1.1");
    struct fi_info *hints = fi_dupinfo(NULL), *info;
    hints->caps = FI_MSG;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    /* Before 1.18 today's `tcp` was called `net`. */
    hints->fabric_attr->prov_name = strdup(version() < FI_VERSION(1, 18) ? "net" : "tcp");
    MUST(getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &info));

    struct wire *wire = endpoint->wire = NEW(struct wire);
    MUST(open_fabric(info->fabric_attr, &wire->fabric, NULL));
    MUST(fi_domain(wire->fabric, info, &wire->domain, NULL));
    MUST(fi_av_open(wire->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &wire->addresses, NULL));
    MUST(fi_cq_open(wire->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &wire->queue, NULL));
    MUST(fi_endpoint(wire->domain, info, &wire->endpoint, NULL));
    MUST(fi_ep_bind(wire->endpoint, &wire->addresses->fid, 0));
    MUST(fi_ep_bind(wire->endpoint, &wire->queue->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(wire->endpoint));
    MUST(fi_getname(&wire->endpoint->fid, &endpoint->name, &(size_t){sizeof endpoint->name}));
    wire->receives = calloc(DEPTH, sizeof *wire->receives);
    for (int index = 0; index < DEPTH; index++)
        post_receive(wire, &wire->receives[index]);
    fi_freeinfo(hints);
    fi_freeinfo(info);
}

void wire_close(struct endpoint *endpoint)
{
    struct wire *wire = endpoint->wire;
    fi_close(&wire->endpoint->fid);
    fi_close(&wire->queue->fid);
    fi_close(&wire->addresses->fid);
    fi_close(&wire->domain->fid);
    fi_close(&wire->fabric->fid);
    for (struct packet *packet; (packet = wire->spare); free(packet))
        wire->spare = packet->next;
    free(wire->receives);
    free(wire);
}

fi_addr_t wire_insert(struct endpoint *endpoint, const struct sockaddr_in *name)
{
    fi_addr_t number;
    MUST(fi_av_insert(endpoint->wire->addresses, name, 1, &number, 0, NULL));
    return number;
}

static void put_by(struct wire *wire, struct packet *packet)
{
    packet->next = wire->spare;
    wire->spare = packet;
}

/* Sends a copy, or returns false if there is no room now. */
bool wire_send(struct endpoint *endpoint, struct peer *peer, const struct header *header, const void *bytes)
{
    struct wire *wire = endpoint->wire;
    if (peer->sending == DEPTH || peer->dead)
        return false;
    if (!wire->spare)
        put_by(wire, malloc(sizeof *wire->spare));
    struct packet *packet = wire->spare;
    packet->peer = peer;
    packet->header = *header;
    packet->header.from = endpoint->name;
    if (header->len)
        memcpy(packet->bytes, bytes, header->len);
    ssize_t code = fi_send(wire->endpoint, &packet->header, sizeof *header + header->len, NULL, peer->on_wire, packet);
    if (code) {
        /* With nothing under way, the provider can only be connecting. */
        peer->dead = code != -FI_EAGAIN || (peer->connected && !peer->sending);
        return false;
    }
    wire->spare = packet->next;
    peer->connected = true;
    peer->sending++;
    return true;
}

/* Takes one packet or one report of the provider's, and says whether there was any. */
bool wire_poll(struct endpoint *endpoint)
{
    struct wire *wire = endpoint->wire;
    /* Later versions write a longer entry. */
    struct fi_cq_err_entry entry[2] = {0};
    ssize_t count = fi_cq_read(wire->queue, entry, 1);
    if (count == -FI_EAVAIL)
        count = fi_cq_readerr(wire->queue, entry, 0);
    struct packet *packet = entry->op_context;
    if (count < 1 || !packet)
        return count > 0;
    if (packet->peer) {
        packet->peer->sending--;
        packet->peer->dead |= entry->err != 0;
        put_by(wire, packet);
    } else {
        if (!entry->err)
            take(endpoint, packet);
        post_receive(wire, packet);
    }
    return true;
}
