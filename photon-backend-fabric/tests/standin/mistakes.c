/*
 * Makes the calls by which Photon's release a07c37e went wrong on a real provider, one mistake in
 * each case, between two endpoints of a child process. It then makes today's calls, which shows
 * that the stand-in objects to the mistake and to nothing else. It prints a line for each run.
 */
#include "standin.h"

#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) do { \
    long code = (call); \
    if (code < 0) \
        breach("the caller", "%s: %s", #call, fi_strerror(-code)); \
} while (0)

enum { BYTES = 16 << 20, QUEUE_SIZE = 8192 };

static const char *chosen;
static bool mended;

/* Whether this run makes that mistake. */
static bool errs(const char *mistake)
{
    return !mended && !strcmp(chosen, mistake);
}

struct rank {
    struct fi_info *info;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    struct fid_mr *region;
    char *memory;
    /* The operations that have ended, and whether it leaves its completions unread. */
    int ended;
    bool behind;
};

static struct rank initiator, target;
static fi_addr_t target_number;

static struct fi_info *choose(const char *provider)
{
    bool cxi = !strcmp(provider, "cxi");
    struct fi_info *hints = fi_dupinfo(NULL), *info;
    hints->caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | (errs("shm") ? 0 : FI_REMOTE_COMM);
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = cxi && !errs("order") ? FI_ORDER_RMA_WAW : 0;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT | (cxi ? 0 : FI_MR_PROV_KEY);
    hints->fabric_attr->prov_name = strdup(provider);
    CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
    while (!errs("efa-direct") && !strcmp(info->fabric_attr->name, "efa-direct"))
        info = info->next;
    return info;
}

static struct fid_mr *enrol(struct rank *rank, uint64_t key)
{
    struct fid_mr *region;
    uint64_t access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    CHECK(fi_mr_reg(rank->domain, rank->memory, BYTES, access, 0, key, errs("flag") ? 1ull << 60 : 0, &region, NULL));
    if (rank->info->domain_attr->mr_mode & FI_MR_ENDPOINT) {
        CHECK(fi_mr_bind(region, &rank->endpoint->fid, 0));
        CHECK(fi_mr_enable(region));
    }
    return region;
}

static void open_rank(struct rank *rank, const char *provider)
{
    struct fid_fabric *fabric;
    struct fid_eq *events;
    int (**extensions)(struct fid *, bool);
    rank->info = choose(provider);
    CHECK(fi_fabric(rank->info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, rank->info, &rank->domain, NULL));
    if (!errs("descriptors") && !fi_open_ops(&rank->domain->fid, "dom_ops_v3", 0, (void **)&extensions, NULL))
        CHECK(extensions[2](&rank->domain->fid, true));
    CHECK(fi_cq_open(rank->domain, &(struct fi_cq_attr){QUEUE_SIZE, .format = FI_CQ_FORMAT_DATA}, &rank->queue, NULL));
    CHECK(fi_av_open(rank->domain, &(struct fi_av_attr){0}, &rank->addresses, NULL));
    CHECK(fi_endpoint(rank->domain, rank->info, &rank->endpoint, NULL));
    CHECK(fi_ep_bind(rank->endpoint, &rank->queue->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_ep_bind(rank->endpoint, &rank->addresses->fid, 0));
    if (!errs("events") && !fi_eq_open(fabric, &(struct fi_eq_attr){0}, &events, NULL))
        CHECK(fi_ep_bind(rank->endpoint, &events->fid, 0));
    CHECK(fi_enable(rank->endpoint));
    rank->memory = calloc(1, BYTES);
    rank->region = enrol(rank, errs("keys") ? 0x9e3779b9 : 0);
}

/* Only the initiator inserts an address. */
static void open_pair(const char *provider)
{
    char name[64];
    open_rank(&initiator, provider);
    open_rank(&target, provider);
    CHECK(fi_getname(&target.endpoint->fid, name, &(size_t){sizeof name}));
    CHECK(fi_av_insert(initiator.addresses, name, 1, &target_number, 0, NULL));
}

static void poll_rank(struct rank *rank)
{
    struct fi_cq_data_entry entry;
    struct fi_cq_err_entry failure = {0};
    ssize_t count = fi_cq_read(rank->queue, &entry, !rank->behind);
    if (count == -FI_EAVAIL && fi_cq_readerr(rank->queue, &failure, 0) > 0)
        breach("the caller", "a transfer fails: %s", fi_strerror(failure.err));
    rank->ended += count > 0;
}

static void poll_both(void)
{
    poll_rank(&initiator);
    poll_rank(&target);
}

static void transfer(bool write, size_t len, uint64_t flags)
{
    static struct fi_context2 context;
    uint64_t address = target.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)target.memory : 0;
    struct fi_msg_rma message = {
        &(struct iovec){initiator.memory, len}, &initiator.region->mem_desc, 1, target_number,
        &(struct fi_rma_iov){address, len, target.region->key}, 1, &context,
    };
    ssize_t posted;
    flags |= FI_COMPLETION | (write ? FI_DELIVERY_COMPLETE : 0);
    while ((posted = (write ? fi_writemsg : fi_readmsg)(initiator.endpoint, &message, flags)) == -FI_EAGAIN)
        poll_both();
    CHECK(posted);
}

static void await(int operations)
{
    while (initiator.ended < operations)
        poll_both();
}

static void expect(bool kept, const char *otherwise)
{
    if (!kept)
        breach("the caller", "%s", otherwise);
}

static void write_once(void)
{
    transfer(true, 4096, 0);
    await(1);
}

static void fork_once(void)
{
    if (!fork())
        _exit(0);
    wait(NULL);
}

static void flood_with_immediates(void)
{
    target.behind = true;
    for (int count = 1; count <= QUEUE_SIZE + 64; count++) {
        transfer(true, 8, FI_REMOTE_CQ_DATA);
        await(count - 32);
    }
    await(QUEUE_SIZE + 64);
}

static void die_during_a_read(void)
{
    target.memory[0] = 1;
    transfer(false, BYTES, 0);
    while (!initiator.memory[0])
        poll_both();
    CHECK(fi_close(&initiator.endpoint->fid));
    for (int polls = 0; polls < 200; polls++, usleep(500))
        poll_rank(&target);
}

/* Today the target first has the initiator forget the key, so no transfer follows. */
static void read_after_the_release(void)
{
    transfer(false, 8, 0);
    await(1);
    CHECK(fi_close(&target.region->fid));
    if (!mended) {
        transfer(false, 8, 0);
        await(2);
    }
}

/* Today the target first waits for the initiator's transfers. */
static void release_during_a_write(void)
{
    initiator.memory[0] = 1;
    transfer(true, BYTES, 0);
    while (!target.memory[0])
        poll_both();
    await(mended);
    CHECK(fi_close(&target.region->fid));
    await(1);
}

/* The release took it that a post never waits. Today the wait is Photon's own timeout. */
static void check_the_wait(void)
{
    expect(standin_count("connect_timeout") == 30, "psm3 aborts before PHOTON_TIMEOUT has passed");
}

/* Nothing mends this. */
static void greet_the_dead(void)
{
    if (!mended)
        CHECK(fi_close(&target.endpoint->fid));
    write_once();
}

/* A record, and the status block that announces it. Without order the second waits for the first. */
static void announce_records(void)
{
    for (int count = 0; count < 20; count += 2) {
        transfer(true, 32, FI_INJECT);
        await(count + !mended);
        transfer(true, 48, FI_INJECT);
        await(count + 2);
    }
    expect(standin_count("crossings") <= 20, "a record crosses the network three times before it is seen");
}

static void count_keys(void)
{
    expect(standin_count("small_keys") == 2, "the rings have none of the fast keys");
}

static void count_descriptors(void)
{
    write_once();
    expect(!standin_count("ignored_descriptors"), "a descriptor is ignored");
}

static void register_for_each_peer(void)
{
    for (int peer = 1; peer <= (mended ? 10 : 1024); peer++)
        enrol(&target, 1000 + peer);
}

static void set_variables(void)
{
    setenv("FI_EFA_FORK_SAFE", errs("fork") ? "0" : "1", 1);
    setenv("FI_EFA_USE_UNSOLICITED_WRITE_RECV", errs("overrun") ? "1" : "0", 1);
    if (!errs("timeout"))
        setenv("FI_PSM3_CONN_TIMEOUT", errs("silent peer") ? "1" : "30", 1);
}

int main(void)
{
    static const struct {
        const char *name, *provider;
        void (*run)(void);
    } cases[] = {
        {"flag", "efa", write_once},
        {"efa-direct", "efa", write_once},
        {"shm", "efa", write_once},
        {"fork", "efa", fork_once},
        {"overrun", "efa", flood_with_immediates},
        {"events", "efa", die_during_a_read},
        {"released key on efa", "efa", read_after_the_release},
        {"released key on opx", "opx", read_after_the_release},
        {"long write on efa", "efa", release_during_a_write},
        {"long write on psm3", "psm3", release_during_a_write},
        {"timeout", "psm3", check_the_wait},
        {"silent peer", "psm3", greet_the_dead},
        {"order", "cxi", announce_records},
        {"keys", "cxi", count_keys},
        {"descriptors", "cxi", count_descriptors},
        {"registrations", "cxi", register_for_each_peer},
    };
    /* The real libfabric takes 0.1 s to start, which the children need not repeat. */
    ((typeof(&fi_getinfo))real("fi_getinfo", "FABRIC_1.3"))(FI_VERSION(1, 9), NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &(struct fi_info *){0});
    setbuf(stdout, NULL);
    dup2(STDOUT_FILENO, STDERR_FILENO);
    for (size_t run = 0; run < 2 * sizeof cases / sizeof *cases; run++) {
        int status;
        chosen = cases[run / 2].name;
        mended = run % 2;
        printf("%s%s: ", chosen, mended ? ", mended" : "");
        if (!fork()) {
            alarm(60);
            set_variables();
            open_pair(cases[run / 2].provider);
            cases[run / 2].run();
            puts("passes");
            _exit(0);
        }
        if (wait(&status) < 0 || !WIFEXITED(status))
            puts("crashes or hangs");
    }
}
