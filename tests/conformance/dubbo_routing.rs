//! Dubbo's ring, condition rules and tag rules.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tower::Service;
use tower_cluster::config::{Config, DubboConditions, DubboTags, Format};
use tower_cluster::route::{Condition, Conditions, Invocation, Router, Tags};
use tower_cluster::{Cluster, ConfigError, Description};

use crate::{Named, cases};

type Params = BTreeMap<String, String>;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Call {
    method: String,
    args: Vec<String>,
    attachments: Params,
    expect: Value,
}

impl Invocation for Call {
    fn method(&self) -> &str {
        &self.method
    }

    fn argument(&self, index: usize) -> Option<Cow<'_, str>> {
        self.args.get(index).map(Into::into)
    }

    fn attachment(&self, key: &str) -> Option<&str> {
        self.attachments.get(key).map(String::as_str)
    }
}

#[derive(Deserialize)]
struct Placement {
    id: u32,
    providers: Vec<String>,
    hash_nodes: Option<u32>,
    hash_arguments: Option<String>,
    calls: Vec<Call>,
}

#[tokio::test]
async fn dubbo_consistent_hash() {
    for case in cases::<Placement>("dubbo-consistent-hash.json") {
        let key = case
            .hash_arguments
            .map(|indexes| format!("arguments:{indexes}"));
        let balance =
            json!({"strategy": "dubbo-hash", "virtual_nodes": case.hash_nodes, "key": key});
        let config = Config::parse(
            &json!({"providers": case.providers, "balance": balance}).to_string(),
            Format::Json,
        );
        let (mut cluster, _) = Cluster::builder()
            .config(config.unwrap(), |provider| Named(provider.name().into()))
            .unwrap();
        for call in case.calls {
            assert_eq!(
                cluster.call(call.clone()).await.unwrap(),
                call.expect,
                "case {}",
                case.id
            );
        }
    }
}

#[derive(Deserialize)]
struct Routing {
    id: u32,
    rule: Option<String>,
    force: Option<bool>,
    enabled: Option<bool>,
    yaml: Option<String>,
    consumer: Party,
    providers: Vec<Party>,
    #[serde(flatten)]
    call: Call,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Party {
    host: String,
    address: String,
    protocol: Option<String>,
    params: Params,
}

impl Routing {
    /// Broadcasts the call, so that the providers which answer are those that routing kept.
    async fn check(&self, router: Result<impl Router<Call> + 'static, ConfigError>) {
        let providers = self.providers.iter().map(|party| {
            let params = party
                .params
                .clone()
                .into_iter()
                .chain(party.protocol.clone().map(|name| ("protocol".into(), name)));
            let description = params.fold(Description::new(&party.address), |all, (key, value)| {
                all.param(key, value)
            });
            (description, Named(party.address.clone()))
        });
        let answer =
            match router.and_then(|router| Cluster::builder().route(router).list(providers)) {
                Ok(cluster) => {
                    let reached: Vec<_> = cluster
                        .broadcast(self.call.clone())
                        .await
                        .into_iter()
                        .map(|(_, reply)| reply.unwrap())
                        .collect();
                    json!(
                        (0..self.providers.len())
                            .filter(|&index| reached.contains(&self.providers[index].address))
                            .collect::<Vec<_>>()
                    )
                }
                Err(error) if self.call.expect != "invalid" => panic!("case {}: {error}", self.id),
                Err(_) => json!("invalid"),
            };
        assert_eq!(answer, self.call.expect, "case {}", self.id);
    }
}

#[tokio::test]
async fn dubbo_condition_router() {
    for case in cases::<Routing>("dubbo-condition-router.json") {
        let flagged = |rule: Condition| {
            vec![
                rule.force(case.force.unwrap_or(false))
                    .enabled(case.enabled.unwrap_or(true)),
            ]
        };
        let rules = match &case.yaml {
            Some(yaml) => yaml
                .parse()
                .map(|file: DubboConditions| file.conditions().collect()),
            None => case.rule.as_ref().unwrap().parse().map(flagged),
        };
        let own = |router: Conditions, (key, value)| router.consumer(key, value);
        let router = |rules| {
            case.consumer
                .params
                .iter()
                .fold(Conditions::new(rules), own)
                .consumer("host", &case.consumer.host)
        };
        case.check(rules.map(router)).await;
    }
}

#[tokio::test]
async fn dubbo_tag_router() {
    for case in cases::<Routing>("dubbo-tag-router.json") {
        let own = |key| case.consumer.params.get(key).map_or("", String::as_str);
        let tags = Tags::dubbo(own("dubbo.force.tag").eq_ignore_ascii_case("true"))
            .default_tag(own("dubbo.tag"));
        case.check(match &case.yaml {
            Some(yaml) => yaml.parse().map(|rule: DubboTags| tags.dubbo_rule(&rule)),
            None => Ok(tags),
        })
        .await;
    }
}
