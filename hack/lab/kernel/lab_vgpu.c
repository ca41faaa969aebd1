// SPDX-License-Identifier: GPL-2.0
/*
 * Stands in for NVIDIA's vGPU host driver, under its names. It binds through driver_override only.
 * An SR-IOV card's vGPUs are its VFs; any other card is an mdev parent with two types. Like the real
 * one it has no PCIe error handler and cannot enable VFs itself. Text written to the parameter `say`
 * goes to the kernel log as the kernel's own, which user space cannot do.
 */
#include <linux/mdev.h>
#include <linux/module.h>

#include "lab_vfio.h"

struct gpu {
	struct mdev_parent parent;
	struct mdev_type type[2], *types[2];
};

static int say(const char *text, const struct kernel_param *param)
{
	printk(KERN_WARNING "%s\n", text);
	return 0;
}

static const struct kernel_param_ops say_ops = { .set = say };
module_param_cb(say, &say_ops, NULL, 0200);

static int add_vgpu(struct device *dev, const struct vfio_device_ops *ops, int (*publish)(struct vfio_device *))
{
	struct vgpu *vgpu = vfio_alloc_device(vgpu, vfio, dev, ops);
	int error;

	if (IS_ERR(vgpu))
		return PTR_ERR(vgpu);
	dev_set_drvdata(dev, vgpu);
	error = publish(&vgpu->vfio);
	if (error)
		vfio_put_device(&vgpu->vfio);
	return error;
}

static void remove_vgpu(struct device *dev)
{
	struct vgpu *vgpu = dev_get_drvdata(dev);

	vfio_unregister_group_dev(&vgpu->vfio);
	vfio_put_device(&vgpu->vfio);
}

#include "lab_sriov.h"

static const struct vfio_device_ops mdev_ops = { VGPU_OPS(emulated), .open_device = vgpu_open };

static int vgpu_probe(struct mdev_device *mdev)
{
	return add_vgpu(&mdev->dev, &mdev_ops, vfio_register_emulated_iommu_dev);
}

static void vgpu_remove(struct mdev_device *mdev)
{
	remove_vgpu(&mdev->dev);
}

static ssize_t describe(struct mdev_type *type, char *text)
{
	return sysfs_emit(text, "num_heads=4, frl_config=60, max_instance=%d\n", strcmp(type->sysfs_name, "230") ? 8 : 16);
}

static struct mdev_driver vgpu_driver = {
	.device_api = VFIO_DEVICE_API_PCI_STRING,
	.driver = { .name = "nvidia-vgpu-vfio", .owner = THIS_MODULE },
	.max_instances = 16,
	.show_description = describe,
	.probe = vgpu_probe,
	.remove = vgpu_remove,
};

static int gpu_probe(struct pci_dev *dev, const struct pci_device_id *id)
{
	struct gpu *gpu;

	if (dev->is_virtfn)
		return vf_probe(dev);
	if (dev->is_physfn)
		return 0;
	/* Never freed, because a type's kobject can outlive the unbind. */
	gpu = kzalloc(sizeof(*gpu), GFP_KERNEL);
	if (!gpu)
		return -ENOMEM;
	gpu->type[0].sysfs_name = "230";
	gpu->type[0].pretty_name = "GRID T4-1Q";
	gpu->type[1].sysfs_name = "231";
	gpu->type[1].pretty_name = "GRID T4-2Q";
	gpu->types[0] = &gpu->type[0];
	gpu->types[1] = &gpu->type[1];
	pci_set_drvdata(dev, gpu);
	return mdev_register_parent(&gpu->parent, &dev->dev, &vgpu_driver, gpu->types, 2);
}

static void gpu_remove(struct pci_dev *dev)
{
	struct gpu *gpu = pci_get_drvdata(dev);

	if (dev->is_virtfn)
		vf_remove(dev);
	else if (!dev->is_physfn)
		mdev_unregister_parent(&gpu->parent);
}

static struct pci_driver gpu_driver = {
	.name = "nvidia",
	.probe = gpu_probe,
	.remove = gpu_remove,
	.driver_managed_dma = true, /* as in the vGPU build */
};

static int __init lab_vgpu_init(void)
{
	return mdev_register_driver(&vgpu_driver) ?: pci_register_driver(&gpu_driver);
}
module_init(lab_vgpu_init);
MODULE_DESCRIPTION("The lab's vGPU host driver");
MODULE_LICENSE("GPL");
