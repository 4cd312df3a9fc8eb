/* Fabrics, domains, regions, queues and endpoints, each with its provider's rules. */
#include "standin.h"

struct endpoint *endpoints;

static int close_plainly(struct fid *fid)
{
    free(fid);
    return 0;
}

static int no_control(struct fid *fid, int command, void *argument)
{
    return -FI_ENOSYS;
}

static int no_extension(struct fid *fid, const char *name, uint64_t flags, void **calls, void *context)
{
    return -FI_ENOSYS;
}

static struct fi_ops plain_calls = {sizeof plain_calls, close_plainly, NULL, no_control, no_extension};

/* Regions */

struct region *find_region(struct domain *domain, uint64_t key)
{
    struct region *region = domain->by_key[key % BUCKETS];
    while (region && region->fid.key != key)
        region = region->next;
    return region;
}

static bool is_remote(const struct region *region)
{
    return region->access & (FI_REMOTE_READ | FI_REMOTE_WRITE);
}

static int close_region(struct fid *fid)
{
    LOCKED;
    struct region *region = (struct region *)fid, **link = &region->domain->by_key[region->fid.key % BUCKETS];
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    region->closed = true;
    counts.registrations -= region->enabled && is_remote(region);
    if (region->endpoint)
        region->endpoint->bound_regions--;
    return 0;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags)
{
    LOCKED;
    struct region *region = (struct region *)fid;
    const struct profile *profile = region->domain->profile;
    REQUIRE(profile, profile->mr_mode & FI_MR_ENDPOINT && other->fclass == FI_CLASS_EP && !flags,
            "it refuses this binding of a region");
    region->endpoint = (struct endpoint *)other;
    REQUIRE(profile, region->endpoint->wire, "a region is bound to an endpoint that is not enabled");
    region->endpoint->bound_regions++;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument)
{
    LOCKED;
    struct region *region = (struct region *)fid;
    REQUIRE(region->domain->profile, command == FI_ENABLE && region->endpoint, "it enables only a bound region");
    if (is_remote(region)) {
        /* Each takes an entry of a list on the card. */
        if (counts.registrations >= (uint64_t)variables.registrations)
            return -FI_ENOSPC;
        counts.registrations++;
        counts.small_keys += region->fid.key < 100;
    }
    region->enabled = true;
    return 0;
}

static int open_region(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset,
                       uint64_t key, uint64_t flags, struct fid_mr **opened, void *context)
{
    static struct fi_ops calls = {sizeof calls, close_region, bind_region, enable_region, no_extension};
    static uint32_t last_key = 1000;
    LOCKED;
    struct domain *domain = (struct domain *)fid;
    const struct profile *profile = domain->profile;
    REQUIRE(profile, !flags, "it refuses a registration with the flags %#lx", flags);
    REQUIRE(profile, len && !offset, "it refuses an empty registration, or one with an offset");
    if (profile->mr_mode & FI_MR_PROV_KEY)
        key = ++last_key;
    REQUIRE(profile, profile->key_size == 8 || !(key >> 8 * profile->key_size), "the key %#lx is too long", key);
    if (find_region(domain, key))
        return -FI_ENOKEY;
    struct region *region = NEW(struct region), **bucket = &domain->by_key[key % BUCKETS];
    *region = (struct region){
        .fid = {{FI_CLASS_MR, context, &calls}, .mem_desc = region, .key = key},
        .domain = domain, .start = (char *)start, .len = len, .access = access,
        .enabled = !(profile->mr_mode & FI_MR_ENDPOINT), .next = *bucket,
    };
    counts.registrations += region->enabled && is_remote(region);
    *bucket = region;
    *opened = &region->fid;
    return 0;
}

/* Completion queues */

void report(struct queue *queue, struct fi_cq_data_entry entry, int error)
{
    struct completion *completion = *queue->last = NEW(struct completion);
    *completion = (struct completion){entry, error};
    queue->last = &completion->next;
    queue->len++;
}

static struct fi_cq_data_entry pop(struct queue *queue)
{
    struct completion first = *queue->first;
    free(queue->first);
    queue->len--;
    if (!(queue->first = first.next))
        queue->last = &queue->first;
    return first.entry;
}

static ssize_t read_queue(struct fid_cq *fid, void *entries, size_t room)
{
    LOCKED;
    struct queue *queue = (struct queue *)fid;
    if (queue->endpoint && queue->endpoint->wire)
        progress(queue->endpoint);
    size_t count = 0;
    while (count < room && queue->first && !queue->first->error)
        ((struct fi_cq_data_entry *)entries)[count++] = pop(queue);
    return count ? (ssize_t)count : queue->first && queue->first->error ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_failure(struct fid_cq *fid, struct fi_cq_err_entry *failure, uint64_t flags)
{
    LOCKED;
    struct queue *queue = (struct queue *)fid;
    if (!queue->first || !queue->first->error)
        return -FI_EAGAIN;
    failure->err = queue->first->error;
    failure->flags = queue->first->entry.flags;
    failure->op_context = pop(queue).op_context;
    return 1;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *wanted, struct fid_cq **opened, void *context)
{
    static struct fi_ops_cq calls = {sizeof calls, .read = read_queue, .readerr = read_failure};
    /* opx has nothing to sleep on, and the others only in some versions. */
    if (wanted->wait_obj != FI_WAIT_NONE || wanted->format != FI_CQ_FORMAT_DATA)
        return -FI_ENOSYS;
    struct queue *queue = NEW(struct queue);
    *queue = (struct queue){{{FI_CLASS_CQ, context, &plain_calls}, &calls}, .last = &queue->first, .size = wanted->size};
    *opened = &queue->fid;
    return 0;
}

/* Event queues, which hold only efa's errors that belong to no operation */

static ssize_t read_events(struct fid_eq *fid, uint32_t *event, void *entry, size_t len, uint64_t flags)
{
    LOCKED;
    return ((struct events *)fid)->errors ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_eq *fid, struct fi_eq_err_entry *error, uint64_t flags)
{
    LOCKED;
    struct events *events = (struct events *)fid;
    if (!events->errors)
        return -FI_EAGAIN;
    events->errors--;
    *error = (struct fi_eq_err_entry){.err = FI_ECONNABORTED, .prov_errno = 9};
    return sizeof *error;
}

static int open_events(struct fid_fabric *fabric, struct fi_eq_attr *wanted, struct fid_eq **opened, void *context)
{
    static struct fi_ops_eq calls = {sizeof calls, .read = read_events, .readerr = read_error};
    if (((struct fabric *)fabric)->profile->provider == OPX)
        return -FI_ENOSYS;
    struct events *events = NEW(struct events);
    events->fid = (struct fid_eq){{FI_CLASS_EQ, context, &plain_calls}, &calls};
    *opened = &events->fid;
    return 0;
}

/* Addresses */

struct peer *find_peer(struct endpoint *endpoint, const struct sockaddr_in *name, fi_addr_t *number)
{
    size_t index = 0;
    while (index < endpoint->peer_count && endpoint->peers[index]->name.sin_port != name->sin_port)
        index++;
    if (index == endpoint->peer_count) {
        endpoint->peers = reallocarray(endpoint->peers, ++endpoint->peer_count, sizeof *endpoint->peers);
        endpoint->peers[index] = NEW(struct peer);
        *endpoint->peers[index] = (struct peer){*name, wire_insert(endpoint, name)};
    }
    if (number)
        *number = index;
    return endpoint->peers[index];
}

static int insert(struct fid_av *fid, const void *names, size_t count, fi_addr_t *numbers, uint64_t flags, void *context)
{
    LOCKED;
    for (size_t index = 0; index < count; index++) {
        struct sockaddr_in name;
        memcpy(&name, (const char *)names + index * sizeof name, sizeof name);
        if (name.sin_family != AF_INET || name.sin_addr.s_addr != htonl(INADDR_LOOPBACK))
            return index;
        find_peer(((struct addresses *)fid)->endpoint, &name, &numbers[index])->inserted = true;
    }
    return count;
}

static int open_addresses(struct fid_domain *domain, struct fi_av_attr *wanted, struct fid_av **opened, void *context)
{
    static struct fi_ops_av calls = {sizeof calls, .insert = insert};
    struct addresses *addresses = NEW(struct addresses);
    addresses->fid = (struct fid_av){{FI_CLASS_AV, context, &plain_calls}, &calls};
    *opened = &addresses->fid;
    return 0;
}

/* Endpoints */

static int close_endpoint(struct fid *fid)
{
    LOCKED;
    struct endpoint *endpoint = (struct endpoint *)fid, **link = &endpoints;
    REQUIRE(endpoint->domain->profile, !endpoint->bound_regions, "it does not close an endpoint that has regions");
    if (endpoint->wire) {
        drain(endpoint);
        wire_close(endpoint);
        while (*link != endpoint)
            link = &(*link)->next;
        *link = endpoint->next;
    }
    if (endpoint->queue)
        endpoint->queue->endpoint = NULL;
    for (size_t index = 0; index < endpoint->peer_count; index++)
        free(endpoint->peers[index]);
    free(endpoint->peers);
    return close_plainly(fid);
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    LOCKED;
    struct endpoint *endpoint = (struct endpoint *)fid;
    REQUIRE(endpoint->domain->profile, !endpoint->wire, "it binds nothing to an endpoint that is enabled");
    if (other->fclass == FI_CLASS_CQ) {
        endpoint->queue = (struct queue *)other;
        endpoint->queue->endpoint = endpoint;
    } else if (other->fclass == FI_CLASS_AV) {
        ((struct addresses *)other)->endpoint = endpoint;
        endpoint->has_addresses = true;
    } else {
        endpoint->events = (struct events *)other;
    }
    return 0;
}

static int enable_endpoint(struct fid *fid, int command, void *argument)
{
    LOCKED;
    struct endpoint *endpoint = (struct endpoint *)fid;
    if (command != FI_ENABLE)
        return -FI_ENOSYS;
    REQUIRE(endpoint->domain->profile, endpoint->queue && endpoint->has_addresses, "an endpoint lacks a binding");
    wire_open(endpoint);
    endpoint->next = endpoints;
    endpoints = endpoint;
    return 0;
}

static int tell_name(struct fid *fid, void *name, size_t *len)
{
    size_t room = *len;
    *len = sizeof(struct sockaddr_in);
    if (room < *len)
        return -FI_ETOOSMALL;
    memcpy(name, &((struct endpoint *)fid)->name, *len);
    return 0;
}

static int open_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **opened, void *context)
{
    static struct fi_ops calls = {sizeof calls, close_endpoint, bind_endpoint, enable_endpoint, no_extension};
    static struct fi_ops_cm naming = {sizeof naming, .getname = tell_name};
    struct domain *domain = (struct domain *)fid;
    struct endpoint *endpoint = NEW(struct endpoint);
    *endpoint = (struct endpoint){
        .fid = {{FI_CLASS_EP, context, &calls}, .cm = &naming, .rma = &rma_calls, .atomic = &atomic_calls},
        .domain = domain, .caps = info->caps, .takes_descriptors = domain->takes_descriptors, .seed = 1,
        .ordered = info->tx_attr->msg_order & info->rx_attr->msg_order & FI_ORDER_RMA_WAW,
    };
    *opened = &endpoint->fid;
    return 0;
}

/* Domains and fabrics */

static int query_atomic(struct fid_domain *domain, enum fi_datatype type, enum fi_op op, struct fi_atomic_attr *limits, uint64_t flags)
{
    *limits = (struct fi_atomic_attr){.count = 1, .size = 8};
    return type == FI_UINT64 && (op == FI_SUM || op == FI_CSWAP) ? 0 : -FI_EOPNOTSUPP;
}

/* Endpoints that are open already stay as they are. */
static int enable_hybrid_mr_desc(struct fid *fid, bool enable)
{
    ((struct domain *)fid)->takes_descriptors = enable;
    return 0;
}

static int extend_domain(struct fid *fid, const char *name, uint64_t flags, void **calls, void *context)
{
    /* Each version has one more than the last. */
    static void *table[] = {NULL, NULL, enable_hybrid_mr_desc, NULL};
    if (((struct domain *)fid)->profile->provider != CXI)
        return -FI_ENOSYS;
    *calls = table;
    return !strcmp(name, "dom_ops_v3") || !strcmp(name, "dom_ops_v4") ? 0 : -FI_EINVAL;
}

/* As before Linux 5.13. */
static void forbid_fork(void)
{
    breach("efa", "it aborts in fork without FI_EFA_FORK_SAFE");
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened, void *context)
{
    static struct fi_ops calls = {sizeof calls, close_plainly, NULL, no_control, extend_domain};
    static struct fi_ops_mr regions = {sizeof regions, .reg = open_region};
    static struct fi_ops_domain of_opx = {sizeof of_opx, open_addresses, open_queue, open_endpoint};
    static struct fi_ops_domain of_others = {sizeof of_others, open_addresses, open_queue, open_endpoint, .query_atomic = query_atomic};
    const struct profile *profile = ((struct fabric *)fabric)->profile;
    if (profile->provider == EFA) {
        REQUIRE(profile, profile->direct || !(info->caps & FI_LOCAL_COMM),
                "with FI_LOCAL_COMM it opens shm, which leaves files and takes signals");
        if (!variables.fork_safe)
            pthread_atfork(forbid_fork, NULL, NULL);
    }
    struct domain *domain = NEW(struct domain);
    domain->fid = (struct fid_domain){{FI_CLASS_DOMAIN, context, &calls}, profile->provider == OPX ? &of_opx : &of_others, &regions};
    domain->profile = profile;
    domain->takes_descriptors = profile->provider != CXI;
    *opened = &domain->fid;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **opened, void *context)
{
    static struct fi_ops_fabric calls = {sizeof calls, .domain = open_domain, .eq_open = open_events};
    struct fabric *fabric = NEW(struct fabric);
    *fabric = (struct fabric){{{FI_CLASS_FABRIC, context, &plain_calls}, &calls}, profile_of(wanted->name)};
    *opened = &fabric->fid;
    return 0;
}
