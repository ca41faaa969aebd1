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
enum { NO_PERMISSION = 4, RESET_REQUIRED = 16, IN_USE = 19, INSUFFICIENT_RESOURCES = 23 };
enum { NO_ATTACH = 2, MAX_GPUS = 256 };

struct gpu { char address[32]; int watched; };
struct instance { struct gpu *gpu; unsigned id, profile, start, size; };
struct field { unsigned id, scope; long long time, latency; unsigned type, status; unsigned long long value; };
struct event { struct gpu *gpu; unsigned long long type, data; unsigned gpu_instance, compute_instance; };

static struct gpu gpus[MAX_GPUS];
static unsigned gpu_count;
static int blind;
static FILE *events;

static char *path_of(char path[4400], const char *address, const char *key)
{
	char library[4096];
	Dl_info info;

	dladdr((void *)path_of, &info);
	snprintf(library, sizeof library, "%s", info.dli_fname);
	snprintf(path, 4400, "%s/fake-nvml/%s%s%s", dirname(library), address, *address ? "." : "", key);
	return path;
}

static FILE *control(const char *address, const char *key, const char *mode)
{
	return fopen(path_of((char[4400]){ 0 }, address, key), mode);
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

/* Writes a GPU's file, or with no `value` deletes it, and leaves a mark for the simulator. */
static int change(const char *address, const char *key, const unsigned *value)
{
	char path[4400];
	FILE *file = value ? control(address, key, "w") : NULL;

	if (file)
		fprintf(file, "%u\n", *value), fclose(file);
	else
		unlink(path_of(path, address, key));
	file = control(address, "changed", "w");
	return file && !fclose(file) ? OK : NO_PERMISSION;
}

/* With `mig-needs-reset`, as on Ampere, only the pending mode changes. */
int nvmlDeviceSetMigMode(struct gpu *gpu, unsigned mode, unsigned *activation)
{
	*activation = setting(gpu->address, "mig-needs-reset", 0) ? RESET_REQUIRED : OK;
	return change(gpu->address, *activation ? "mig-next" : "mig", &mode);
}

int nvmlDeviceGetVgpuHeterogeneousMode(struct gpu *gpu, unsigned *mode) { return query(gpu, "mixed", &mode[1]); }

/* The real one answers IN_USE once a vGPU exists. This one cannot see them. */
int nvmlDeviceSetVgpuHeterogeneousMode(struct gpu *gpu, unsigned *mode)
{
	return setting(gpu->address, "mig", 0) ? NOT_SUPPORTED : change(gpu->address, "mixed", &mode[1]);
}

/* The A100's, by index, with their slices. */
static const unsigned profiles[][2] = { { 19, 1 }, { 14, 2 }, { 9, 3 }, { 5, 4 }, { 0, 7 } };
enum { PROFILES = 5, MAX_INSTANCES = 8 };

int nvmlDeviceGetGpuInstanceProfileInfo(struct gpu *gpu, unsigned profile, unsigned *id)
{
	*id = profiles[profile % PROFILES][0];
	return profile < PROFILES ? OK : NOT_SUPPORTED;
}

/* The file instance-N has an instance's profile, and compute-N is there while it has a compute instance. */
static const char *key_of(const char *kind, unsigned id)
{
	static char key[32];

	snprintf(key, sizeof key, "%s-%u", kind, id);
	return key;
}

static long profile_at(struct gpu *gpu, unsigned id) { return setting(gpu->address, key_of("instance", id), -1); }

static struct instance *handle_at(struct gpu *gpu, unsigned id)
{
	struct instance *instance = malloc(sizeof *instance);

	*instance = (struct instance){ gpu, id, profile_at(gpu, id) };
	return instance;
}

/* Or `mig-instances` gives just a count. */
int nvmlDeviceGetGpuInstances(struct gpu *gpu, unsigned profile, struct instance **found, unsigned *count)
{
	*count = 0;
	if (setting(gpu->address, "types", -1) < 0)
		return profile == 19 ? query(gpu, "mig-instances", count) : OK;
	for (unsigned id = 1; id < MAX_INSTANCES; id++)
		if (profile_at(gpu, id) == profile)
			found[(*count)++] = handle_at(gpu, id);
	return OK;
}

/* Only slices are counted. The real one also has fixed places for each profile. */
int nvmlDeviceCreateGpuInstance(struct gpu *gpu, unsigned profile, struct instance **out)
{
	unsigned slices = 0, free_id = 0;

	for (unsigned id = MAX_INSTANCES; id--;)
		for (unsigned index = 0; index < PROFILES; index++) {
			slices += profiles[index][0] == (id ? profile_at(gpu, id) : profile) ? profiles[index][1] : 0;
			free_id = id && profile_at(gpu, id) < 0 ? id : free_id;
		}
	if (!setting(gpu->address, "mig", 0) || slices > 7)
		return slices > 7 ? INSUFFICIENT_RESOURCES : NOT_SUPPORTED;
	change(gpu->address, key_of("compute", free_id), NULL);
	change(gpu->address, key_of("instance", free_id), &profile);
	*out = handle_at(gpu, free_id);
	return OK;
}

int nvmlGpuInstanceGetInfo(struct instance *instance, struct instance *info) { return *info = *instance, OK; }

int nvmlGpuInstanceGetComputeInstances(struct instance *instance, unsigned profile, struct instance **found, unsigned *count)
{
	*count = setting(instance->gpu->address, key_of("compute", instance->id), -1) == profile;
	*found = instance;
	return OK;
}

int nvmlGpuInstanceDestroy(struct instance *instance)
{
	if (setting(instance->gpu->address, key_of("compute", instance->id), -1) >= 0)
		return IN_USE;
	return change(instance->gpu->address, key_of("instance", instance->id), NULL);
}

int nvmlGpuInstanceGetComputeInstanceProfileInfo(struct instance *instance, unsigned index, unsigned engines, unsigned *info)
{
	info[0] = 0, info[1] = 1; /* its ID and slices */
	return index ? NOT_SUPPORTED : OK;
}

int nvmlGpuInstanceCreateComputeInstance(struct instance *instance, unsigned profile, struct instance **out)
{
	*out = instance;
	return change(instance->gpu->address, key_of("compute", instance->id), &profile);
}

int nvmlComputeInstanceDestroy(struct instance *instance) { return change(instance->gpu->address, key_of("compute", instance->id), NULL); }

/* The IDs in the file `types`, or the one in `vgpu-type`. */
int nvmlDeviceGetSupportedVgpus(struct gpu *gpu, unsigned *count, unsigned *types)
{
	unsigned listed[64] = { 0 };
	FILE *file = control(gpu->address, "types", "r");
	int status = file ? OK : query(gpu, "vgpu-type", listed);

	for (*count = !file; file && *count < 64 && fscanf(file, "%u", &listed[*count]) == 1;)
		++*count;
	if (file)
		fclose(file);
	if (types)
		memcpy(types, listed, *count * sizeof *listed);
	return status || types ? status : INSUFFICIENT_SIZE;
}

/* The file type-ID has the most that fit on a card, the MIG profile, and the name. */
static int describe(unsigned type, unsigned *most, unsigned *profile, char name[64])
{
	FILE *file = control("", key_of("type", type), "r");
	int is_known = file && fscanf(file, "%u %u %63[^\n]", most, profile, name) == 3;

	if (file)
		fclose(file);
	return is_known ? OK : NOT_SUPPORTED;
}

int nvmlVgpuTypeGetName(unsigned type, char *name, unsigned *size)
{
	unsigned other;

	if (describe(type, &other, &other, name))
		snprintf(name, *size, "NVIDIA SIM-%u", type);
	return OK;
}

int nvmlVgpuTypeGetMaxInstances(struct gpu *gpu, unsigned type, unsigned *most)
{
	return describe(type, most, &(unsigned){ 0 }, (char[64]){ 0 });
}

int nvmlVgpuTypeGetGpuInstanceProfileId(unsigned type, unsigned *profile)
{
	return describe(type, &(unsigned){ 0 }, profile, (char[64]){ 0 });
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
