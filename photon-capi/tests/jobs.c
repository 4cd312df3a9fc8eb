/* Several jobs in one process: one after the other, and side by side in contexts. */
#include "support.h"

#include <pthread.h>

static void start(int longest_id)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.cap.max_cid_size = longest_id;
    OK(photon_init(&config));
}

static photon_context enter_new_context(void)
{
    photon_context context;
    OK(photon_context_create(&context));
    OK(photon_context_switch(context, NULL));
    return context;
}

/* What one job gives out, and no other takes. */
struct handles {
    struct window w;
    photon_rid request, collective;
    photon_coll_comm group;
};

static struct handles make_handles(void)
{
    struct handles made = {.w = open_window(8192, 1)};
    OK(photon_post_send_buffer_rdma(SELF, made.w.bytes, 8, 0, &made.request));
    OK(photon_collective_init(PHOTON_COLL_BARRIER, id(1), &made.collective, 0));
    OK(photon_collective_comm_create(&(int){SELF}, 1, RANKS, &made.group));
    return made;
}

static void refuse_handles(struct handles *foreign, struct handles *own)
{
    int flag;
    struct photon_collective_t call = {.kind = PHOTON_COLLECTIVE_BARRIER, .group = foreign->group};
    REFUSED(photon_collective_run(0, &call), "no group");
    REFUSED(photon_wait(foreign->request), "no request");
    CHECK(photon_test(foreign->request, &flag, NULL, NULL) == 1 && flag == -1);
    REFUSED(photon_collective_join(foreign->collective, NULL, NULL, 0, 0, NULL), "no collective");
    REFUSED(photon_get_with_completion(NEXT, 8, &foreign->w.own, &own->w.next, id(1), id(2), 0),
            "no registered region");
    OK(photon_put_with_completion(NEXT, 8, &own->w.own, &foreign->w.next, id(1), id(2), 0));
    struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_FAILED);
    CHECK(event.cause == PHOTON_CAUSE_INVALID_KEY);
    OK(photon_release_event(&event));
}

static void handles_end_with_their_job(void)
{
    start(-1);
    struct handles old = make_handles();
    OK(photon_finalize());
    start(-1);
    struct handles new = make_handles();
    refuse_handles(&old, &new);
    OK(photon_collective_comm_free(old.group));
    REFUSED(photon_collective_comm_free(old.group), "no group");
    OK(photon_register_buffer(old.w.bytes + 4096, 8));
    REFUSED(photon_free(old.w.bytes), "still registered");

    photon_context context = enter_new_context();
    CHECK(!photon_initialized() && photon_rank() == -1);
    start(-1);
    struct handles other = make_handles();
    refuse_handles(&new, &other);
    REFUSED(photon_collective_comm_free(new.group), "no group");
    REFUSED(photon_free(new.w.bytes), "in this context");
    REFUSED(photon_free(old.w.bytes), "still registered");
    REFUSED(photon_context_free(context), "photon_finalize");
    OK(photon_finalize());
    OK(photon_context_free(context));
    REFUSED(photon_fence(0, 0), "context was freed");
    REFUSED(photon_put_with_completion(0, 8, &new.w.own, &new.w.own, id(1), id(2), 0), "was freed");

    photon_context next = enter_new_context();
    REFUSED(photon_context_switch(context, NULL), "no context");
    REFUSED(photon_context_free(context), "no context");
    REFUSED(photon_context_free(PHOTON_CONTEXT_DEFAULT), "default");
    OK(photon_context_switch(PHOTON_CONTEXT_DEFAULT, &context));
    CHECK(context == next);
    OK(photon_context_free(next));
    barrier();
    OK(photon_finalize());
    OK(photon_free(old.w.bytes));
    OK(photon_free(new.w.bytes));
    OK(photon_free(other.w.bytes));
    OK(photon_collective_comm_free(new.group));
    OK(photon_collective_comm_free(other.group));
}

static void check_longest_id(int asked, uint32_t longest)
{
    static unsigned char bytes[1025];
    char text[16];
    start(asked);
    OK(photon_get_attribute("max_id", text, sizeof text));
    CHECK(atoi(text) == (int)longest);
    struct window w = open_window(4096, 0);
    buffer to = at(w.next, 2048);
    fill(bytes, sizeof bytes, 3);
    photon_cid cid = {.data = bytes, .size = longest};
    /* More than a ledger holds, so that some wait in the backlog. */
    for (int i = 0; i < 600; i++)
        OK(photon_put_with_completion(NEXT, 2048, &w.own, &to, cid, cid, 0));
    for (int i = 0; i < 2 * 600; i++) {
        struct photon_event_t event;
        OK(photon_wait_event(0, PHOTON_PROBE_ANY, -1, &event));
        CHECK(event.id.size == longest && is_filled(event.id.data, longest, 3));
        OK(photon_release_event(&event));
    }
    cid.size++;
    REFUSED(photon_put_with_completion(NEXT, 0, NULL, NULL, cid, cid, 0), "max_cid_size");
    close_window(&w);
    OK(photon_finalize());
}

static void the_longest_id_is_as_stated(void)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.cap.max_cid_size = 1025;
    REFUSED(photon_init(&config), "at most 1024");
    check_longest_id(1024, 1024);
    check_longest_id(-1, 64);
    check_longest_id(15, 15);
    setenv("PHOTON_MAX_ID", "1024", 1);
    check_longest_id(-1, 1024);
    check_longest_id(0, 1024);
    unsetenv("PHOTON_MAX_ID");
}

/* The ranks of one parity find each other through the default context. */
static photon_coll_comm half;

static int gather_in_half(void *unused, void *send, void *receive, int bytes)
{
    photon_context own;
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_ALLGATHER, half, 0, send, receive, bytes, PHOTON_UINT8, PHOTON_COLL_OP_SUM};
    OK(photon_context_switch(PHOTON_CONTEXT_DEFAULT, &own));
    OK(photon_collective_run(0, &call));
    return (void)unused, photon_context_switch(own, NULL);
}

static int meet(void *unused)
{
    return (void)unused, 0;
}

enum { PUTS = 2000, THREADS = 2 };

struct library {
    photon_context context;
    struct window w;
    uint64_t mark;
};

static struct library open_library(photon_context context, uint64_t mark)
{
    struct library library = {context, open_window(8, 0), mark};
    return library;
}

/* Two threads of a library share its ids, and never see the other library's. */
static void *put_and_probe(void *argument)
{
    struct library *library = argument;
    OK(photon_context_switch(library->context, NULL));
    buffer from = {.addr = (uintptr_t)&library->mark};
    for (int i = 0; i < PUTS; i++)
        OK(photon_put_with_completion(NEXT, 8, &from, &library->w.next, id(0), id(library->mark), NO_LCE));
    for (int i = 0; i < PUTS; i++)
        expect(LEDGER, library->mark, PREVIOUS);
    return NULL;
}

static void use(struct library *libraries, int count)
{
    pthread_t threads[3 * THREADS];
    for (int i = 0; i < count * THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, put_and_probe, &libraries[i / THREADS]));
    for (int i = 0; i < count * THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    for (int i = 0; i < count; i++) {
        OK(photon_context_switch(libraries[i].context, NULL));
        int ranks = 1;
        struct photon_collective_t call = {
            PHOTON_COLLECTIVE_ALLREDUCE, NULL, 0, NULL, &ranks, 1, PHOTON_INT32, PHOTON_COLL_OP_SUM};
        OK(photon_collective_run(0, &call));
        CHECK(ranks == RANKS && libraries[i].w.words[0] == libraries[i].mark);
    }
}

static void libraries_leave_each_other_alone(void)
{
    struct library libraries[3];
    int members[MOST_RANKS], count = 0;
    start(-1);
    libraries[2] = open_library(PHOTON_CONTEXT_DEFAULT, 30);
    for (int rank = SELF % 2; rank < RANKS; rank += 2)
        members[count++] = rank;
    OK(photon_collective_comm_create(members, count, RANKS, &half));
    struct photon_config_t own = configuration(PHOTON_EXCH_EXTERNAL), all = configuration(PHOTON_EXCH_PMI);
    own.address = SELF / 2, own.nproc = count;
    own.exch.allgather = gather_in_half, own.exch.barrier = meet;
    REFUSED(photon_init(&own), "photon_context_create");
    OK(photon_init(NULL));
    OK(photon_init(&all));
    CHECK(all.address == SELF && all.nproc == RANKS);

    photon_context context = enter_new_context();
    OK(photon_init(&own));
    OK(photon_init(&own));
    REFUSED(photon_init(&all), "photon_context_create");
    CHECK(SELF == own.address && RANKS == count);
    libraries[0] = open_library(context, 10);
    context = enter_new_context();
    start(-1);
    libraries[1] = open_library(context, 20);

    for (int left = 3; left > 0; left--) {
        struct library *last = &libraries[left - 1];
        use(libraries, left);
        close_window(&last->w);
        OK(photon_finalize());
        if (last->context)
            OK(photon_context_free(last->context));
    }
    OK(photon_context_switch(PHOTON_CONTEXT_DEFAULT, NULL));
    OK(photon_collective_comm_free(half));
}

static void contexts_are_limited(void)
{
    photon_context contexts[256];
    for (int i = 0; i < 255; i++)
        OK(photon_context_create(&contexts[i]));
    REFUSED(photon_context_create(&contexts[255]), "at most 255");
    REFUSED(photon_context_switch(contexts[255], NULL), "no context");
    for (int i = 0; i < 255; i++)
        OK(photon_context_free(contexts[i]));
}

int main(void)
{
    the_longest_id_is_as_stated();
    handles_end_with_their_job();
    libraries_leave_each_other_alone();
    contexts_are_limited();
    puts("passed");
    return 0;
}
