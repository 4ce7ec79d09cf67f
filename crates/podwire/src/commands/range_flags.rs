//! The flags that say how ranges are allocated, named as kube-controller-manager's.

use clap::Args;
use controller::LeaseName;
use ipnet::IpNet;

use super::values;

#[derive(Debug, Args)]
#[command(next_help_heading = "Ranges")]
pub struct RangeFlags {
    /// The pods' range, or one of each family in the order that nodes get them [default: ClusterCIDR objects only]
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = values::cidr)]
    cluster_cidr: Vec<IpNet>,

    /// The Services' range, or one of each family; no node gets a block that touches it
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = values::cidr)]
    service_cluster_ip_range: Vec<IpNet>,

    /// The prefix length of a node's range in a cluster of one family [default: 24 for IPv4, 64 for IPv6]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size: Option<u8>,

    /// The prefix length of a node's IPv4 range [default: 24]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv4: Option<u8>,

    /// The prefix length of a node's IPv6 range [default: 64]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv6: Option<u8>,

    /// The name of the controllers' Lease
    #[arg(long, value_name = "NAME", default_value = "podwire-controller", value_parser = values::object_name)]
    leader_elect_resource_name: String,

    /// The namespace of the controllers' Lease
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = values::object_name)]
    leader_elect_resource_namespace: String,
}

impl RangeFlags {
    pub fn ranges(&self) -> controller::RangeFlags {
        controller::RangeFlags {
            cluster_cidr: self.cluster_cidr.clone(),
            service_cluster_ip_range: self.service_cluster_ip_range.clone(),
            node_cidr_mask_size: self.node_cidr_mask_size,
            node_cidr_mask_size_ipv4: self.node_cidr_mask_size_ipv4,
            node_cidr_mask_size_ipv6: self.node_cidr_mask_size_ipv6,
        }
    }

    pub fn lease(&self) -> LeaseName {
        let (name, namespace) = (&self.leader_elect_resource_name, &self.leader_elect_resource_namespace);
        LeaseName { name: name.clone(), namespace: namespace.clone() }
    }
}
