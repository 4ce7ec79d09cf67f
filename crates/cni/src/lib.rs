//! The Container Network Interface protocol: configs, results, versions, errors and a plugin's entry point.
