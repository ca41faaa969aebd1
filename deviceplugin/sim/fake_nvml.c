/*
 * A stand-in for libnvidia-ml.so.1, for the real pynvml to load. It is driven by files in the
 * directory `fake-nvml` beside it: `init`, and ADDRESS.KEY for each GPU. A file holds a number, or
 * `hang` or `crash`. A query whose file is missing is not supported.
 *
 * With NO_ATTACH it counts no GPUs, as drivers before 590.37 and the 600 branch do, unless the file
 * `no-attach-works` holds 1. That a handle is then NOT_FOUND is a guess; `make test-gpu` checks it.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, FUNCTION_NOT_FOUND = 13 };
enum { NO_ATTACH = 2, MAX_GPUS = 256 };

struct gpu { char address[32]; int watched; };
struct field { unsigned id, scope; long long time, latency; unsigned type, status; unsigned long long value; };
struct event { struct gpu *gpu; unsigned long long type, data; unsigned gpu_instance, compute_instance; };

static struct gpu gpus[MAX_GPUS];
static unsigned gpu_count;
static int blind;
static FILE *events;

static FILE *control(const char *address, const char *key, const char *mode)
{
	char library[4096], path[4400];
	Dl_info info;

	dladdr((void *)control, &info);
	snprintf(library, sizeof library, "%s", info.dli_fname);
	snprintf(path, sizeof path, "%s/fake-nvml/%s%s%s", dirname(library), address, *address ? "." : "", key);
	return fopen(path, mode);
}

static long setting(const char *address, const char *key, long otherwise)
{
	char word[32] = "";
	FILE *file = control(address, key, "r");

	if (!file)
		return otherwise;
	int words = fscanf(file, "%31s", word);
	fclose(file);
	while (!strcmp(word, "hang"))
		pause();
	if (!strcmp(word, "crash"))
		raise(SIGSEGV);
	return words == 1 ? atol(word) : otherwise;
}

static int query(struct gpu *gpu, const char *key, unsigned *out)
{
	long status = setting(gpu->address, "query", OK), value = setting(gpu->address, key, -1);

	if (status || value < 0)
		return status ? status : NOT_SUPPORTED;
	*out = value;
	return OK;
}

static int query_wide(struct gpu *gpu, const char *key, unsigned long long *out)
{
	unsigned value = 0;
	int status = query(gpu, key, &value);

	*out = value;
	return status;
}

int nvmlInitWithFlags(unsigned flags)
{
	FILE *users = control("", "users", "a");

	if (users) {
		fprintf(users, "%d\n", getpid());
		fclose(users);
	}
	blind = flags & NO_ATTACH && !setting("", "no-attach-works", 0);
	return setting("", "init", OK);
}

int nvmlSystemGetDriverVersion(char *version, unsigned size)
{
	snprintf(version, size, "%ld.45.04", setting("", "driver", 570));
	return OK;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Simulated Error"; }

/* `bound` is a link to the fake node's directory of NVIDIA's driver. */
static int is_bound(const char *address)
{
	char key[64];
	FILE *directory;

	snprintf(key, sizeof key, "bound/%s", address);
	directory = control("", key, "r");
	return directory && !fclose(directory);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, struct gpu **out)
{
	if (blind || !is_bound(address))
		return NOT_FOUND;
	*out = &gpus[gpu_count++ % MAX_GPUS];
	snprintf((*out)->address, sizeof (*out)->address, "%s", address);
	return setting(address, "handle", OK);
}

/* The number in the file `serial` makes all of a GPU's identity. */
static int identity(struct gpu *gpu, const char *format, char *text, unsigned size)
{
	unsigned serial = 0;
	int status = query(gpu, "serial", &serial);

	snprintf(text, size, format, serial);
	return status;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) { return identity(gpu, "GPU-%08x-0000-0000-0000-000000000000", text, size); }
int nvmlDeviceGetSerial(struct gpu *gpu, char *text, unsigned size) { return identity(gpu, "132%010u", text, size); }
int nvmlDeviceGetBoardPartNumber(struct gpu *gpu, char *text, unsigned size) { return identity(gpu, "900-2G183-0000-001", text, size); }
int nvmlDeviceGetVbiosVersion(struct gpu *gpu, char *text, unsigned size) { return identity(gpu, "90.04.96.00.01", text, size); }

int nvmlDeviceGetFieldValues(struct gpu *gpu, int count, struct field *fields)
{
	for (int i = 0; i < count; i++)
		fields[i].status = fields[i].id == 230 ? query_wide(gpu, "recovery-action", &fields[i].value) : NOT_SUPPORTED;
	return setting(gpu->address, "query", OK);
}

int nvmlDeviceGetRemappedRows(struct gpu *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed)
{
	int first = query(gpu, "remap-pending", pending), second = query(gpu, "remap-failed", failed);

	return first && second ? first : OK;
}

int nvmlDeviceGetRetiredPagesPendingStatus(struct gpu *gpu, unsigned *out) { return query(gpu, "retirement-pending", out); }

int nvmlDeviceGetRetiredPages(struct gpu *gpu, unsigned cause, unsigned *count, unsigned long long *pages)
{
	*count = cause ? setting(gpu->address, "retired-pages", 0) : 0;
	return pages || !*count ? OK : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetTotalEccErrors(struct gpu *gpu, unsigned type, unsigned counter, unsigned long long *out)
{
	return type == 1 && counter == 0 ? query_wide(gpu, "ecc-uncorrectable", out) : NOT_SUPPORTED;
}

/* Its name from driver 535. Unless `clocks-event-reasons` holds 1, it answers as pynvml does for a missing symbol. */
int nvmlDeviceGetCurrentClocksEventReasons(struct gpu *gpu, unsigned long long *out)
{
	return setting("", "clocks-event-reasons", 0) ? query_wide(gpu, "clock-reasons", out) : FUNCTION_NOT_FOUND;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(struct gpu *gpu, unsigned long long *out) { return query_wide(gpu, "clock-reasons", out); }

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending)
{
	int status = query(gpu, "mig", current);

	*pending = setting(gpu->address, "mig-next", *current);
	return status;
}

int nvmlDeviceGetGpuInstanceProfileInfo(struct gpu *gpu, unsigned profile, unsigned *id)
{
	*id = 19;
	return profile ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetGpuInstances(struct gpu *gpu, unsigned id, void *instances, unsigned *count)
{
	return id == 19 ? query(gpu, "mig-instances", count) : NOT_SUPPORTED;
}

int nvmlDeviceGetSupportedVgpus(struct gpu *gpu, unsigned *count, unsigned *types)
{
	unsigned type = 0;
	int status = query(gpu, "vgpu-type", &type);

	*count = 1;
	if (types)
		*types = type;
	return status || types ? status : INSUFFICIENT_SIZE;
}

int nvmlVgpuTypeGetName(unsigned type, char *name, unsigned *size)
{
	snprintf(name, *size, "NVIDIA SIM-%u", type);
	return OK;
}

int nvmlEventSetCreate(void **set)
{
	*set = events = control("", "events", "a+");
	return events && !fseek(events, 0, SEEK_END) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceRegisterEvents(struct gpu *gpu, unsigned long long types, void *set)
{
	gpu->watched = types & 8;
	return setting(gpu->address, "register", OK);
}

/* Each line of `events` is ADDRESS XID INSTANCE. */
int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout_ms)
{
	char address[32];

	for (unsigned waited = 0; waited < timeout_ms; waited += 50) {
		while (fscanf(events, "%31s %llu %u", address, &event->data, &event->gpu_instance) == 3)
			for (event->gpu = gpus; event->gpu < gpus + gpu_count; event->gpu++)
				if (event->gpu->watched && !strcmp(event->gpu->address, address))
					return OK;
		clearerr(events);
		usleep(50000);
	}
	return TIMEOUT;
}
