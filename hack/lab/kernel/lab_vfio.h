/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The PCI device that a VM sees in one of the lab's vGPUs: config space and one BAR of memory, with
 * no interrupts. That is as much VFIO as QEMU needs. What NVIDIA's vGPUs present is not copied.
 */
#include <linux/pci.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/vfio.h>

#define REGION_SHIFT 40
#define BAR_SIZE 4096

struct vgpu {
	struct vfio_device vfio;
	u8 config[PCI_CFG_SPACE_SIZE], bar[BAR_SIZE];
	unsigned int type; /* of a VF; 0 is no vGPU */
	bool open;
};

static struct vgpu *vgpu_of(struct vfio_device *vfio)
{
	return container_of(vfio, struct vgpu, vfio);
}

static size_t region_size(u64 index)
{
	if (index == VFIO_PCI_CONFIG_REGION_INDEX)
		return PCI_CFG_SPACE_SIZE;
	return index == VFIO_PCI_BAR0_REGION_INDEX ? BAR_SIZE : 0;
}

static u8 *bytes_at(struct vfio_device *vfio, loff_t position, size_t count)
{
	u64 index = position >> REGION_SHIFT, offset = position & (BIT_ULL(REGION_SHIFT) - 1);

	if (!count || offset + count > region_size(index))
		return NULL;
	return (index == VFIO_PCI_CONFIG_REGION_INDEX ? vgpu_of(vfio)->config : vgpu_of(vfio)->bar) + offset;
}

static int vgpu_open(struct vfio_device *vfio)
{
	u8 *config = memset(vgpu_of(vfio)->config, 0, PCI_CFG_SPACE_SIZE);

	*(__le16 *)&config[PCI_VENDOR_ID] = cpu_to_le16(PCI_VENDOR_ID_NVIDIA);
	*(__le16 *)&config[PCI_DEVICE_ID] = cpu_to_le16(0x1eb8);
	*(__le16 *)&config[PCI_CLASS_DEVICE] = cpu_to_le16(PCI_CLASS_DISPLAY_3D);
	memcpy(vgpu_of(vfio)->bar, "vGPU", 4); /* so that a VM can tell that it reaches the BAR */
	return 0;
}

static ssize_t vgpu_read(struct vfio_device *vfio, char __user *to, size_t count, loff_t *position)
{
	u8 *from = bytes_at(vfio, *position, count);

	if (!from)
		return -EINVAL;
	return copy_to_user(to, from, count) ? -EFAULT : count;
}

static ssize_t vgpu_write(struct vfio_device *vfio, const char __user *from, size_t count, loff_t *position)
{
	u8 *to = bytes_at(vfio, *position, count);

	if (!to)
		return -EINVAL;
	return copy_from_user(to, from, count) ? -EFAULT : count;
}

static long vgpu_ioctl(struct vfio_device *vfio, unsigned int command, unsigned long argument)
{
	void __user *user = (void __user *)argument;
	union {
		struct vfio_device_info device;
		struct vfio_region_info region;
		struct vfio_irq_info irq;
	} info;
	size_t size = sizeof(info.irq); /* and of the part of a device's that every QEMU knows */

	if (command == VFIO_DEVICE_RESET || command == VFIO_DEVICE_SET_IRQS)
		return 0;
	if (command == VFIO_DEVICE_GET_REGION_INFO)
		size = sizeof(info.region);
	else if (command != VFIO_DEVICE_GET_INFO && command != VFIO_DEVICE_GET_IRQ_INFO)
		return -ENOTTY;
	if (copy_from_user(&info, user, size))
		return -EFAULT;

	if (command == VFIO_DEVICE_GET_INFO) {
		info.device.flags = VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET;
		info.device.num_regions = VFIO_PCI_NUM_REGIONS;
		info.device.num_irqs = VFIO_PCI_NUM_IRQS;
	} else if (command == VFIO_DEVICE_GET_REGION_INFO) {
		info.region.offset = (u64)info.region.index << REGION_SHIFT;
		info.region.size = region_size(info.region.index);
		info.region.flags = info.region.size ? VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE : 0;
	} else {
		info.irq.flags = VFIO_IRQ_INFO_EVENTFD;
		info.irq.count = info.irq.index == VFIO_PCI_ERR_IRQ_INDEX; /* QEMU warns without it */
	}
	return copy_to_user(user, &info, size) ? -EFAULT : 0;
}

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
#define KERNEL_OPS(kind) .release = vfio_free_device
#else
#define KERNEL_OPS(kind) \
	.bind_iommufd = vfio_iommufd_##kind##_bind, .unbind_iommufd = vfio_iommufd_##kind##_unbind, \
	.attach_ioas = vfio_iommufd_##kind##_attach_ioas, .detach_ioas = vfio_iommufd_##kind##_detach_ioas
#endif
#define VGPU_OPS(kind) .name = "lab_vgpu", .read = vgpu_read, .write = vgpu_write, .ioctl = vgpu_ioctl, KERNEL_OPS(kind)
