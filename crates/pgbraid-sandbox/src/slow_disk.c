/*
 * A simulated disk for one PostgreSQL server, as an LD_PRELOAD library.
 *
 * Each read of a file under base/ and each flush sleeps before it runs. A sleep
 * holds no lock, so any number of processes can wait at once.
 *
 * The file named by SLOW_DISK_CONTROL is mapped into every process. The benchmark
 * sets the delays there, and reads back how often they were applied.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

struct delay {
    uint64_t nanoseconds; /* Under a second. Zero turns the delay off. */
    uint64_t count;
};

/* slow_disk.rs knows this layout. */
static struct {
    struct delay read, flush;
} *control;

__attribute__((constructor)) static void attach(void)
{
    const char *path = getenv("SLOW_DISK_CONTROL");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return;
    void *mapped = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped != MAP_FAILED)
        control = mapped;
    /* By default the kernel may add 50 microseconds to a sleep. */
    prctl(PR_SET_TIMERSLACK, 1000UL);
}

static void sleep_for(struct delay *delay)
{
    struct timespec left = {.tv_nsec = (long) __atomic_load_n(&delay->nanoseconds, __ATOMIC_RELAXED)};
    if (left.tv_nsec == 0)
        return;
    __atomic_fetch_add(&delay->count, 1, __ATOMIC_RELAXED);
    /* Backends signal each other all the time, which must not shorten the wait. */
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &left, &left) == EINTR)
        continue;
}

static void before_read(int file)
{
    if (!control || __atomic_load_n(&control->read.nanoseconds, __ATOMIC_RELAXED) == 0)
        return;
    char link[32], path[4096];
    int saved = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = readlink(link, path, sizeof path);
    if (length > 0 && memmem(path, (size_t) length, "/data/base/", strlen("/data/base/")))
        sleep_for(&control->read);
    errno = saved;
}

static void before_flush(int file)
{
    (void) file;
    if (control)
        sleep_for(&control->flush);
}

#define INTERPOSE(before, type, name, parameters, arguments) \
    type name parameters                                     \
    {                                                        \
        static type(*next) parameters;                       \
        if (!next)                                           \
            next = dlsym(RTLD_NEXT, #name);                  \
        before(file);                                        \
        return next arguments;                               \
    }

INTERPOSE(before_read, ssize_t, pread, (int file, void *to, size_t size, off_t at), (file, to, size, at))
INTERPOSE(before_read, ssize_t, preadv, (int file, const struct iovec *to, int parts, off_t at),
          (file, to, parts, at))
#ifdef __GLIBC__
INTERPOSE(before_read, ssize_t, pread64, (int file, void *to, size_t size, off64_t at), (file, to, size, at))
INTERPOSE(before_read, ssize_t, preadv64, (int file, const struct iovec *to, int parts, off64_t at),
          (file, to, parts, at))
#endif
INTERPOSE(before_flush, int, fsync, (int file), (file))
INTERPOSE(before_flush, int, fdatasync, (int file), (file))
