/* Times photon_get_buffer_private among 1 and 10,000 regions of 4 to 64 KiB, and registration. */
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

enum { REGIONS = 10000, PITCH = 128 << 10, LOOKUPS = 5000000 };

static char *memory;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void require(int holds)
{
    if (!holds) {
        fprintf(stderr, "%s\n", photon_last_error());
        exit(1);
    }
}

static char *start(uint64_t region)
{
    return memory + region * PITCH;
}

static uint64_t length(int region)
{
    return 4096 << region % 5;
}

/* Nanoseconds for a look-up at `offset` from the start of a random region. */
static double look_up(int regions, int offset, int wanted)
{
    const struct photon_buffer_priv_t *key;
    uint64_t random = 1;
    double began = now();
    for (int i = 0; i < LOOKUPS; i++) {
        random = random * 6364136223846793005 + 1;
        char *address = start((random >> 32) * regions >> 32) + offset;
        require(photon_get_buffer_private(address, 64, &key) == wanted);
    }
    return (now() - began) / LOOKUPS;
}

static void report(int regions)
{
    printf("%5d regions: hit %.1f ns, miss %.1f ns\n", regions, look_up(regions, 1000, PHOTON_OK),
           look_up(regions, 100 << 10, PHOTON_ERROR));
}

int main(void)
{
    struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI};
    require(photon_init(&config) == PHOTON_OK);
    memory = mmap(NULL, (size_t)REGIONS * PITCH, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(photon_register_buffer(start(0), length(0)) == PHOTON_OK);
    report(1);

    double began = now();
    for (int region = 1; region < REGIONS; region++)
        require(photon_register_buffer(start(region), length(region)) == PHOTON_OK);
    double registering = (now() - began) / (REGIONS - 1);
    report(REGIONS);
    began = now();
    for (int region = 0; region < REGIONS; region++)
        require(photon_unregister_buffer(start(region), length(region)) == PHOTON_OK);
    printf("register %.0f ns, unregister %.0f ns\n", registering, (now() - began) / REGIONS);
    return photon_finalize();
}
