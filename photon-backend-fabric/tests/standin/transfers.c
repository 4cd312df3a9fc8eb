/*
 * Writes, reads and atomics, at both ends.
 *
 * A source is read as late as may be, a long transfer takes many polls, and one operation in four
 * is held back while later ones pass it, unless order was promised.
 */
#include "standin.h"

#include <sched.h>
#include <time.h>

/* What is posted to a peer, or owed to it. */
struct operation {
    struct header header;
    void *context;
    uint64_t flags;
    /* The local bytes, and the region that the caller has named for them. */
    char *bytes;
    struct region *region;
    /* For how many more turns it is held back. */
    int held;
    bool sent;
    /* An answer's: whether its bytes come from the region that the header names. */
    bool serves_read;
    struct operation *next;
    char copy[];
};

enum { PIECES_PER_TURN = 4, PACKETS_PER_POLL = 64 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct operation *append(struct endpoint *endpoint, struct peer *peer, struct header header, const void *copy, size_t len)
{
    struct operation *operation = calloc(1, sizeof *operation + len), **link = &peer->operations;
    operation->header = header;
    operation->header.offset = 0;
    operation->header.crossings = endpoint->crossings + 1;
    if (len)
        operation->bytes = memcpy(operation->copy, copy, len);
    while (*link)
        link = &(*link)->next;
    return *link = operation;
}

static void end(struct endpoint *endpoint, struct operation **link, int error)
{
    struct operation *operation = *link;
    enum kind kind = operation->header.kind;
    if (kind != ANSWER && kind != HELLO) {
        uint64_t flags = kind == WRITE ? FI_RMA | FI_WRITE : kind == READ ? FI_RMA | FI_READ : FI_ATOMIC | FI_READ;
        report(endpoint->queue, (struct fi_cq_data_entry){operation->context, flags}, error);
        endpoint->open--;
    }
    *link = operation->next;
    free(operation);
}

/* The target's side */

/* Where a transfer starts, or null if it is to fail. Only cxi's card checks the key of each packet. */
static char *resolve(struct endpoint *endpoint, const struct header *header, uint64_t right, bool begun)
{
    const struct profile *profile = endpoint->domain->profile;
    struct region *region = find_region(endpoint->domain, header->key);
    if (!region || !region->enabled) {
        if (profile->provider == CXI || profile->direct)
            return NULL;
        REQUIRE(profile, !begun, "a transfer goes on in memory whose key was closed");
        REQUIRE(profile, profile->provider == PSM3, "the target crashes on a key that it does not know");
        return NULL;
    }
    uint64_t offset = header->address - (profile->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->start : 0);
    REQUIRE(profile, offset <= region->len && header->total <= region->len - offset, "a transfer leaves its region");
    REQUIRE(profile, (region->access & right) == right, "a region does not allow this transfer");
    return region->start + offset;
}

/* Aligned words are stored whole, as a card does. */
static void land(char *to, const char *from, size_t len)
{
    size_t done = 0;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (uint64_t word; len <= 256 && (uintptr_t)to % 8 == 0 && done + 8 <= len; done += 8) {
        memcpy(&word, from + done, 8);
        __atomic_store_n((uint64_t *)(to + done), word, __ATOMIC_RELAXED);
    }
    memcpy(to + done, from + done, len - done);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static void answer(struct endpoint *endpoint, struct peer *peer, uint64_t id, int error, const uint64_t *value)
{
    size_t len = value ? sizeof *value : 0;
    append(endpoint, peer, (struct header){.kind = ANSWER, .id = id, .error = error, .total = len}, value, len);
}

static void serve_write(struct endpoint *endpoint, struct peer *peer, const struct packet *packet)
{
    const struct header *header = &packet->header;
    const struct profile *profile = endpoint->domain->profile;
    bool last = header->offset + header->len == header->total;
    char *to = resolve(endpoint, header, FI_REMOTE_WRITE, header->offset > 0);
    if (to)
        land(to + header->offset, packet->bytes, header->len);
    if (to && last && header->has_immediate) {
        REQUIRE(profile, profile->provider != EFA || !variables.unsolicited_writes || endpoint->queue->len < endpoint->queue->size,
                "immediates overrun the completion queue");
        uint64_t flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
        report(endpoint->queue, (struct fi_cq_data_entry){.flags = flags, .data = header->data}, 0);
    }
    if (last)
        answer(endpoint, peer, header->id, to ? 0 : FI_EIO, NULL);
}

static void serve_atomic(struct endpoint *endpoint, struct peer *peer, const struct header *header)
{
    uint64_t *word = (uint64_t *)resolve(endpoint, header, FI_REMOTE_READ | FI_REMOTE_WRITE, false), old = header->compare;
    REQUIRE(endpoint->domain->profile, (uintptr_t)word % 8 == 0, "an atomic's word is not aligned");
    if (word && header->kind == ADD)
        old = __atomic_fetch_add(word, header->data, __ATOMIC_SEQ_CST);
    else if (word)
        __atomic_compare_exchange_n(word, &old, header->data, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    answer(endpoint, peer, header->id, word ? 0 : FI_EIO, word ? &old : NULL);
}

static void take_answer(struct endpoint *endpoint, struct peer *peer, const struct packet *packet)
{
    const struct header *header = &packet->header;
    struct operation **link = &peer->operations;
    while (*link && ((*link)->header.kind == ANSWER || (*link)->header.id != header->id))
        link = &(*link)->next;
    if (!*link)
        return;
    int error = (*link)->region && (*link)->region->closed && header->len ? FI_EFAULT : header->error;
    if (!error && header->len)
        land((*link)->bytes + header->offset, packet->bytes, header->len);
    if (error || header->offset + header->len == header->total)
        end(endpoint, link, error);
}

void take(struct endpoint *endpoint, const struct packet *packet)
{
    struct header header = packet->header;
    struct peer *peer = find_peer(endpoint, &header.from, NULL);
    peer->heard = true;
    if (header.crossings > endpoint->crossings)
        endpoint->crossings = header.crossings;
    if (header.crossings > counts.crossings)
        counts.crossings = header.crossings;
    if (header.kind == ANSWER) {
        take_answer(endpoint, peer, packet);
    } else if (endpoint->domain->profile->direct && !peer->inserted) {
        answer(endpoint, peer, header.id, FI_ENOTCONN, NULL);
    } else if (header.kind == HELLO) {
        answer(endpoint, peer, header.id, 0, NULL);
    } else if (header.kind == WRITE) {
        serve_write(endpoint, peer, packet);
    } else if (header.kind != READ) {
        serve_atomic(endpoint, peer, &header);
    } else if (resolve(endpoint, &header, FI_REMOTE_READ, false)) {
        header.kind = ANSWER;
        append(endpoint, peer, header, NULL, 0)->serves_read = true;
    } else {
        answer(endpoint, peer, header.id, FI_EIO, NULL);
    }
}

/* Sending */

static void send_piece(struct endpoint *endpoint, struct peer *peer, struct operation *operation)
{
    struct header *header = &operation->header;
    const char *from = operation->bytes;
    if (operation->serves_read && !(from = resolve(endpoint, header, FI_REMOTE_READ, true))) {
        header->error = FI_EIO;
        header->total = header->offset;
    }
    size_t left = header->kind == WRITE || header->kind == ANSWER ? header->total - header->offset : 0;
    header->len = left < PIECE ? left : PIECE;
    if (wire_send(endpoint, peer, header, left ? from + header->offset : NULL)) {
        header->offset += header->len;
        operation->sent = header->len == left;
    }
}

/* Whether nobody waits for an answer to it. cxi reports nothing before its target has it. */
static bool ends_when_sent(const struct profile *profile, const struct operation *operation)
{
    return operation->header.kind == ANSWER
        || (operation->header.kind == WRITE && profile->provider != CXI && operation->flags & FI_INJECT_COMPLETE);
}

/* opx and psm3 send again for ever, and report nothing. */
static void mourn(struct endpoint *endpoint, struct peer *peer)
{
    const struct profile *profile = endpoint->domain->profile;
    while (peer->operations && (profile->provider == EFA || profile->provider == CXI)) {
        if (peer->operations->serves_read && profile->provider == EFA) {
            REQUIRE(profile, endpoint->events, "it aborts on an error that belongs to no operation, for want of an event queue");
            endpoint->events->errors++;
        }
        end(endpoint, &peer->operations, FI_EHOSTUNREACH);
    }
}

static void take_turn(struct endpoint *endpoint, struct peer *peer)
{
    const struct profile *profile = endpoint->domain->profile;
    bool write_waits = false, ordered_write_waits = false;
    for (struct operation **link = &peer->operations, *operation; (operation = *link) && !peer->dead;) {
        bool write = operation->header.kind == WRITE;
        bool ordered = write && endpoint->ordered && operation->header.total <= profile->ordered_size;
        if (write && !operation->sent && operation->region && operation->region->closed) {
            end(endpoint, link, FI_EFAULT);
            continue;
        }
        if (operation->held) {
            operation->held--;
        } else if (!operation->sent && !(ordered && ordered_write_waits)) {
            for (int piece = 0; piece < PIECES_PER_TURN && !operation->sent; piece++)
                send_piece(endpoint, peer, operation);
            counts.reordered += write && write_waits && operation->sent;
        }
        write_waits |= write && !operation->sent;
        ordered_write_waits |= ordered && !operation->sent;
        if (operation->sent && ends_when_sent(profile, operation))
            end(endpoint, link, 0);
        else
            link = &operation->next;
    }
    if (peer->dead)
        mourn(endpoint, peer);
}

void progress(struct endpoint *endpoint)
{
    for (int packets = 0; packets < PACKETS_PER_POLL && wire_poll(endpoint);)
        packets++;
    for (size_t index = 0; index < endpoint->peer_count; index++)
        take_turn(endpoint, endpoint->peers[index]);
}

/* Before a close: a card would have acknowledged by now what has landed. All else is dropped. */
void drain(struct endpoint *endpoint)
{
    for (size_t index = 0; index < endpoint->peer_count; index++) {
        struct peer *peer = endpoint->peers[index];
        for (struct operation *operation; (operation = peer->operations); free(operation)) {
            if (operation->header.kind == ANSWER && !operation->serves_read)
                send_piece(endpoint, peer, operation);
            peer->operations = operation->next;
        }
    }
}

/* Posting */

/* psm3 connects inside the first post. A thread of its own answers for the process's other endpoints. */
static void connect_blocking(struct endpoint *endpoint, struct peer *peer)
{
    double deadline = now() + variables.connect_timeout;
    append(endpoint, peer, (struct header){.kind = HELLO}, NULL, 0);
    while (!peer->heard) {
        REQUIRE(endpoint->domain->profile, now() < deadline,
                "it aborts, since a peer has not answered within FI_PSM3_CONN_TIMEOUT (%ld s)", variables.connect_timeout);
        for (struct endpoint *each = endpoints; each; each = each->next)
            progress(each);
        sched_yield();
    }
}

static struct region *check_descriptor(struct endpoint *endpoint, void *descriptor, const char *bytes, size_t len, uint64_t right)
{
    const struct profile *profile = endpoint->domain->profile;
    struct region *region = descriptor;
    REQUIRE(profile, region || !(profile->mr_mode & FI_MR_LOCAL), "a transfer lacks its descriptor");
    if (region && !endpoint->takes_descriptors)
        counts.ignored_descriptors++;
    else if (region)
        REQUIRE(profile, !region->closed && region->domain == endpoint->domain && region->access & right
                    && bytes >= region->start && bytes + len <= region->start + region->len,
                "a descriptor does not cover its transfer");
    return region;
}

static ssize_t post(struct fid_ep *fid, fi_addr_t number, struct header header, char *bytes, void *descriptor, uint64_t flags, void *context)
{
    static uint64_t last_id;
    LOCKED;
    struct endpoint *endpoint = (struct endpoint *)fid;
    const struct profile *profile = endpoint->domain->profile;
    bool inject = flags & FI_INJECT;
    REQUIRE(profile, number < endpoint->peer_count && endpoint->peers[number]->inserted, "the address was never inserted");
    REQUIRE(profile, endpoint->caps & (header.kind == WRITE || header.kind == READ ? FI_RMA : FI_ATOMIC), "the capability was not asked for");
    REQUIRE(profile, header.total <= profile->max_msg_size, "a transfer of %lu bytes is too long", header.total);
    /* efa's inject size is for sends. */
    REQUIRE(profile, !inject || (header.kind == WRITE && profile->provider != EFA && header.total <= profile->inject_size),
            "it does not inject a write of %lu bytes", header.total);
    REQUIRE(profile, !header.has_immediate || profile->provider == EFA || profile->provider == PSM3, "its writes carry no immediate");
    REQUIRE(profile, !header.has_immediate || profile->cq_data_size == 8 || !(header.data >> 8 * profile->cq_data_size),
            "the immediate %#lx is too wide", header.data);
    REQUIRE(profile, context || !(profile->mode & FI_CONTEXT2), "an operation lacks its context");
    struct region *region = inject ? NULL : check_descriptor(endpoint, descriptor, bytes, header.total, header.kind == WRITE ? FI_WRITE : FI_READ);

    struct peer *peer = endpoint->peers[number];
    if (profile->provider == PSM3 && !peer->heard)
        connect_blocking(endpoint, peer);
    /* efa shakes hands first. */
    bool first = profile->provider == EFA && !peer->greeted;
    peer->greeted = true;
    if (first || endpoint->open >= profile->queue_size)
        return -FI_EAGAIN;
    if (profile->mode & FI_CONTEXT2)
        memset(context, 0xa5, sizeof(struct fi_context2));
    header.id = ++last_id;
    struct operation *operation = append(endpoint, peer, header, bytes, inject ? header.total : 0);
    if (!inject)
        operation->bytes = bytes;
    operation->region = region;
    operation->context = context;
    operation->flags = flags;
    operation->held = rand_r(&endpoint->seed) % 4 ? 0 : 1 + rand_r(&endpoint->seed) % 3;
    endpoint->open++;
    take_turn(endpoint, peer);
    return 0;
}

static ssize_t post_message(struct fid_ep *fid, enum kind kind, const struct fi_msg_rma *message, uint64_t flags)
{
    const uint64_t known = FI_COMPLETION | FI_INJECT | FI_REMOTE_CQ_DATA | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
    const struct profile *profile = ((struct endpoint *)fid)->domain->profile;
    REQUIRE(profile, message->iov_count == 1 && message->rma_iov_count == 1, "a transfer has more than one part");
    REQUIRE(profile, message->msg_iov->iov_len == message->rma_iov->len, "a transfer's two ends differ in length");
    REQUIRE(profile, !(flags & ~known), "it refuses a transfer with the flags %#lx", flags);
    struct header header = {
        .kind = kind, .key = message->rma_iov->key, .address = message->rma_iov->addr, .total = message->rma_iov->len,
        .has_immediate = flags & FI_REMOTE_CQ_DATA, .data = message->data,
    };
    return post(fid, message->addr, header, message->msg_iov->iov_base, message->desc ? *message->desc : NULL, flags, message->context);
}

static ssize_t post_write(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    return post_message(fid, WRITE, message, flags);
}

static ssize_t post_read(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    return post_message(fid, READ, message, flags);
}

static ssize_t post_swap(struct fid_ep *fid, const void *operand, size_t count, void *operand_descriptor, const void *compare,
                         void *compare_descriptor, void *result, void *descriptor, fi_addr_t number, uint64_t address,
                         uint64_t key, enum fi_datatype type, enum fi_op op, void *context)
{
    REQUIRE(((struct endpoint *)fid)->domain->profile, count == 1 && type == FI_UINT64 && op == (compare ? FI_CSWAP : FI_SUM),
            "the stand-in lacks this atomic");
    struct header header = {
        .kind = compare ? SWAP : ADD, .key = key, .address = address, .total = 8,
        .data = *(const uint64_t *)operand, .compare = compare ? *(const uint64_t *)compare : 0,
    };
    return post(fid, number, header, result, descriptor, 0, context);
}

static ssize_t post_add(struct fid_ep *fid, const void *operand, size_t count, void *operand_descriptor, void *result,
                        void *descriptor, fi_addr_t number, uint64_t address, uint64_t key, enum fi_datatype type,
                        enum fi_op op, void *context)
{
    return post_swap(fid, operand, count, operand_descriptor, NULL, NULL, result, descriptor, number, address, key, type, op, context);
}

struct fi_ops_rma rma_calls = {sizeof rma_calls, .readmsg = post_read, .writemsg = post_write};
struct fi_ops_atomic atomic_calls = {sizeof atomic_calls, .readwrite = post_add, .compwrite = post_swap};
