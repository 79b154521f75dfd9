//! The address patterns of Dubbo's tag rules. Matching does no I/O, so host names compare as text.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use crate::error::ConfigError;
use crate::provider::{Provider, split_address};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct AddressPattern {
    host: Host,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Any,
    Network(IpNet),
    Octets([RangeInclusive<u8>; 4]),
    Name(String),
}

fn ip_of(host: &str) -> Option<IpAddr> {
    host.trim_start_matches('[')
        .trim_end_matches(']')
        .parse()
        .ok()
}

impl AddressPattern {
    pub(super) fn matches(&self, provider: &Provider) -> bool {
        let (host, port) = provider.host_and_port();
        let fits = match &self.host {
            Host::Any => true,
            Host::Network(network) => ip_of(host).is_some_and(|ip| network.contains(&ip)),
            Host::Octets(ranges) => match ip_of(host) {
                Some(IpAddr::V4(ip)) => ranges
                    .iter()
                    .zip(ip.octets())
                    .all(|(range, octet)| range.contains(&octet)),
                _ => false,
            },
            Host::Name(name) => name.eq_ignore_ascii_case(host),
        };
        fits && self
            .port
            .is_none_or(|wanted| port.and_then(|port| port.parse().ok()) == Some(wanted))
    }

    fn parse(text: &str) -> Option<Self> {
        if let Ok(network) = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        {
            return Some(Self {
                host: Host::Network(network),
                port: None,
            });
        }
        let (host, port) = split_address(text);
        let port = port.map(str::parse).transpose().ok()?;
        let octet = |part: &str| match part.split_once('-') {
            _ if part == "*" => Some(0..=255),
            Some((low, high)) => Some(low.parse().ok()?..=high.parse().ok()?),
            None => Some(part.parse().ok()?..=part.parse().ok()?),
        };
        let is_name = host.contains(char::is_alphabetic)
            && host
                .chars()
                .all(|c| c.is_alphanumeric() || ".-_".contains(c));
        let host = match host {
            "*" | "*.*.*.*" if port.is_none() => Host::Any,
            "*" | "0.0.0.0" => Host::Octets([0, 0, 0, 0].map(|low| low..=255)),
            _ if host.starts_with('[') => Host::Network(ip_of(host)?.into()),
            _ if is_name => Host::Name(host.to_owned()),
            _ => Host::Octets(
                host.split('.')
                    .map(octet)
                    .collect::<Option<Vec<_>>>()?
                    .try_into()
                    .ok()?,
            ),
        };
        Some(Self { host, port })
    }
}

impl FromStr for AddressPattern {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let message = || {
            format!(
                r#"expected an address such as "10.0.0.7:80", "10.0.1.*" or "10.0.0.0/16", not {text:?}"#
            )
        };
        Self::parse(text.trim()).ok_or_else(|| ConfigError::new(message()))
    }
}
