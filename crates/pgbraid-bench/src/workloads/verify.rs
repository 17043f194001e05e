//! Placeholder.
pub fn workloads() -> Vec<super::Workload> {
    Vec::new()
}
