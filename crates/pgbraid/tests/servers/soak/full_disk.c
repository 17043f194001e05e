/*
 * A disk that can fill up, as an LD_PRELOAD library.
 *
 * While the file named by FULL_DISK_FLAG exists, a write that would make a regular file longer fails with ENOSPC.
 */
#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static int is_full(int file, off64_t end)
{
    const char *flag = getenv("FULL_DISK_FLAG");
    struct stat found;
    int saved = errno;
    int full = flag && access(flag, F_OK) == 0 && fstat(file, &found) == 0 && S_ISREG(found.st_mode) &&
               end > found.st_size;
    errno = full ? ENOSPC : saved;
    return full;
}

#define INTERPOSE(type, name, parameters, arguments, end, failure) \
    type name parameters                                           \
    {                                                              \
        static type(*next) parameters;                             \
        if (!next)                                                 \
            next = dlsym(RTLD_NEXT, #name);                        \
        return is_full(file, end) ? failure : next arguments;      \
    }

INTERPOSE(ssize_t, pwrite, (int file, const void *from, size_t size, off_t at), (file, from, size, at),
          at + (off64_t) size, -1)
INTERPOSE(ssize_t, pwrite64, (int file, const void *from, size_t size, off64_t at), (file, from, size, at),
          at + (off64_t) size, -1)
INTERPOSE(ssize_t, pwritev, (int file, const struct iovec *from, int parts, off_t at), (file, from, parts, at),
          at + 1, -1)
INTERPOSE(int, posix_fallocate, (int file, off_t at, off_t size), (file, at, size), at + size, ENOSPC)
