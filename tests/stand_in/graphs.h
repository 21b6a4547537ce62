// CUDA graphs of kernels.

#include <list>

struct CUgraphNode_st {
  CUgraph graph;
  Launch launch;
};

struct CUgraph_st { std::list<CUgraphNode_st> nodes; };
struct CUgraphExec_st { std::list<CUgraphNode_st> nodes; };

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  IN_CONTEXT;
  return create(graph);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* kernel) {
  IN_CONTEXT;
  REQUIRE(is_ours(graph) && kernel->kernelParams && !kernel->extra, INVALID_VALUE);
  for (size_t i = 0; i < count; i++) {
    REQUIRE(dependencies[i]->graph == graph, INVALID_VALUE);
    REQUIRE(std::count(dependencies, dependencies + count, dependencies[i]) == 1, INVALID_VALUE);
  }
  const Launch launch = launch_of(kernel->func, *kernel);
  TRY(check_launch(launch));
  return give(node, &graph->nodes.emplace_back(graph, launch));
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id, const CUkernelNodeAttrValue* value) {
  IN_CONTEXT;
  REQUIRE(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE);
  TRY(apply_attribute(node->launch, id, *value));
  return check_launch(node->launch);
}

#if DRIVER >= 12030
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edges, size_t count) {
  IN_CONTEXT;
  for (size_t i = 0; i < count; i++) {
    REQUIRE(from[i]->graph == graph && to[i]->graph == graph && from[i] != to[i], INVALID_VALUE);
    if (!edges || edges[i].type != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) continue;
    REQUIRE(edges[i].from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && edges[i].to_port == 0, INVALID_VALUE);
    to[i]->launch.is_pdl = true;
    TRY(check_launch(to[i]->launch));
  }
  return CUDA_SUCCESS;
}
#endif

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  REQUIRE(is_ours(graph), INVALID_VALUE);
  return create(ready, {graph->nodes});
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_ours(graph) && is_our_stream(stream), INVALID_HANDLE);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_ours(graph) && is_our_stream(stream), INVALID_HANDLE);
  for (const CUgraphNode_st& node : graph->nodes) {
    TRY(check_launch(node.launch));
    run(node.launch, "node");
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }
